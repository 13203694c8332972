"""F-beta from counts, as Keras metrics, and as the target of a decision rule."""
