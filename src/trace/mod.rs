//! Recording, reading, estimating, replaying and drawing traces.
