"""The OpenCL runtime, and the compiler of both runtimes. Nothing else imports pyopencl."""
