"""What LiteRT and TFLite Micro demand of a graph, as the data of a `Target`."""
