//! One tensor type over host and device memory.

mod device;
