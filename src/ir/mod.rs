//! A function as passes see it: a control-flow graph of the input's instructions, and of those that they add.

mod alteration;
mod graph;
mod liveness;
mod origin;
mod step;

pub use alteration::{Alteration, AlterationId, Alterations, Displaced};
pub use graph::{Arrangement, Block, BlockId, CallCount, Destination, Edge, Exit, Graph, JumpTable};
pub use liveness::Liveness;
pub use origin::{FrameState, InlineId, InlinedCall, InlinedCalls, Origin};
pub use step::{Borrowed, Inserted, NewCode, RuntimeSymbol, Step, StepKind, Steps};
