//! The options that turn single passes on and off.

use clap::Args;

/// Each is on with a profile, and off in a shuffle, unless it is set.
#[derive(Clone, Debug, Args)]
pub struct Passes {
    /// Copy small leaf functions into hot calls
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pub inline_small_functions: Option<bool>,

    /// Copy the paths of a function that call nothing into hot calls
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pub inline_fast_paths: Option<bool>,

    /// Move the saving of registers off the paths that call nothing
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pub shrink_wrap: Option<bool>,

    /// Make hot calls through the GOT, and not through the PLT
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pub plt: Option<bool>,

    /// Replace hot jumps with copies of the short blocks that they lead to
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pub tail_duplication: Option<bool>,

    /// Make a branch to a tail call go straight to the callee
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pub simplify_conditional_tail_calls: Option<bool>,

    /// Pad before hot loops, so that they cross fewer cache lines
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pub align_blocks: Option<bool>,

    /// Keep the no-ops inside blocks
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pub keep_nops: Option<bool>,
}
