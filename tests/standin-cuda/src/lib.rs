//! A strict stand-in for the CUDA driver library. Test equipment only.
