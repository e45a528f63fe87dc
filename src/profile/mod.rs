//! Profiles: one model, and readers and writers around it.

pub mod model;
