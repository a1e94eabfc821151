"""What is stored of a model and its streams, and how it is read and written."""
