site_name: xops
site_description: Exact, differentiable array ops and int8 tensors for JAX
strict: true
theme:
  name: material
  font: false
validation:
  anchors: warn
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            members_order: __all__
            merge_init_into_class: true
            show_source: false
            filters: ["!^_", "!^tree_", "^__call__$"]
nav:
  - index.md
  - Ops:
      - arithmetic.md
      - binning.md
      - indexing.md
      - windows.md
      - sampling.md
      - filters.md
      - points.md
      - mapping.md
      - recipes.md
      - porting.md
  - gradients.md
  - Quantization:
      - autoquant.md
      - calibration.md
      - training.md
      - checkpoints.md
      - quantization.md
      - formats.md
      - runtimes.md
      - models.md
      - files.md
      - weights.md
      - recurrent.md
      - convert.md
  - sharding.md
  - accelerators.md
  - performance.md
  - architecture.md
  - extending.md
  - Reference:
      - api/xops.md
      - api/extend.md
      - api/xops_grad.md
      - api/quant.md
