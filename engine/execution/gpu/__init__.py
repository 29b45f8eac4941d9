"""Running a model on a GPU: CUDA graphs, an executor that answers late, and sampling on the device."""
