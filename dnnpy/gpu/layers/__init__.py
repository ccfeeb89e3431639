"""Problems and kernels of the layers between gemms. They are OpenCL C 1.2, for any device."""
