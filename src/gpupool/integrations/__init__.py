"""Support for other tools: MLflow, Dask and Jupyter. The core names none of them."""
