//! A library with the heap as its allocator, for the tests of `dlopen`.
