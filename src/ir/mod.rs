//! A function as passes see it: a control-flow graph of the input's instructions, and of those that they add.

mod graph;
mod liveness;
mod step;

pub use graph::{Arrangement, Block, BlockId, CallCount, Destination, Edge, Exit, Graph, JumpTable, Source};
pub use liveness::Liveness;
pub use step::{Borrowed, Inserted, NewCode, RuntimeSymbol, Step, Steps};
