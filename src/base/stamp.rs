//! What an output says about how it was made. It lies in a loaded section, so that `strip` leaves it alone.

use serde::{Deserialize, Serialize};

/// Holds a [`Stamp`] as JSON.
pub const SECTION: &str = ".hotlink.info";

#[derive(Debug, Serialize, Deserialize)]
pub struct Stamp {
    /// Of hotlink.
    pub version: String,
    pub purpose: Purpose,
    /// The last part of each profile's path. The rest would make the output depend on where it was built.
    pub profiles: Vec<String>,
    pub functions: usize,
    pub moved_functions: usize,
    /// Of the profile's weight.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub optimized_percent: Option<f64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Purpose {
    Optimized,
    Instrumented,
    Shuffled,
    /// It was written again with nothing moved.
    #[default]
    Copied,
}
