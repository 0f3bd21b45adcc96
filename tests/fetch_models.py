"""Download the public models and images that tests and benchmarks read: `fetch_models.py FOLDER`.

The models are from MLCommons, TensorFlow and Google Coral, under Apache-2.0. The images are the
first 100 of CIFAR-10's test set (Krizhevsky, 2009), as ETH Zurich's ERAN repository lists them.
"""

import hashlib
import io
import sys
from pathlib import Path
from urllib.request import urlopen

import numpy as np

GITHUB = "https://raw.githubusercontent.com"
# For each folder at a fixed commit, its files and how their SHA-256 starts.
MODELS = {
    "mlcommons/tiny/1afd2c9820f795965a6134facd0b4dfae41ef23f/benchmark/training": {
        "anomaly_detection/trained_models/ad01_int8.tflite": "87cf24194ef93d1d",
        "image_classification/trained_models/pretrainedResnet.tflite": "b5c0046d6e0328b4",
        "image_classification/trained_models/pretrainedResnet_quant.tflite": "3c002613d1b2475e",
        "keyword_spotting/trained_models/kws_ref_model.tflite": "aeea436800704fce",
        "keyword_spotting/trained_models/kws_ref_model_float32.tflite": "e5004c6f1012246e",
        "visual_wake_words/trained_models/vww_96_float.tflite": "115bbc094d211956",
        "visual_wake_words/trained_models/vww_96_int8.tflite": "597a384c8c2c8a12",
    },
    "tensorflow/tflite-micro/90b983c2b3f1480642e040bbd2ddb37b998f3424/tensorflow/lite/micro": {
        "examples/hello_world/models/hello_world_int8.tflite": "505ee4fae7fa46ab",
        "examples/micro_speech/models/micro_speech_quantized.tflite": "09e5e2a9dfb2d8ed",
        "models/person_detect.tflite": "808cfdfc0cf3a6fa",
    },
    "google-coral/test_data/104342d2d3480b3e66203073dac24f4e2dbb4c41": {
        "deeplabv3_mnv2_dm05_pascal_quant.tflite": "0470d2a782aa54ee",
        "tf2_mobilenet_v2_1.0_224_ptq.tflite": "5d3137241276e79c",
    },
}
IMAGES = "eth-sri/eran/8771d3158b2c64a360d5bdfd4433490863257dd6/data/cifar10_test.csv"
# Of the table as bytes: a label, then the pixels, in each row.
IMAGES_CHECKSUM = "0924a64bce174eb4"


def download(path):
    with urlopen(f"{GITHUB}/{path}", timeout=120) as response:
        return response.read()


def check(name, data, checksum):
    if not hashlib.sha256(data).hexdigest().startswith(checksum):
        raise SystemExit(f"{name} is not the file that the tests expect: its checksum differs.")


def main(folder):
    folder.mkdir(parents=True, exist_ok=True)
    for source, files in MODELS.items():
        for path, checksum in files.items():
            data = download(f"{source}/{path}")
            check(path, data, checksum)
            (folder / Path(path).name).write_bytes(data)
    rows = np.loadtxt(io.BytesIO(download(IMAGES)), np.uint8, delimiter=",", max_rows=100)
    check(IMAGES, rows.tobytes(), IMAGES_CHECKSUM)
    images, labels = rows[:, 1:].reshape(-1, 32, 32, 3), rows[:, 0]
    np.savez(folder / "cifar10_test_100_lossless.npz", x=images, y=labels)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
