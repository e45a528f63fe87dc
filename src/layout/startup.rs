//! The body that runs hotlink's start-up code, and goes on to the file's own.

use super::{Body, Content, Item, Target};
use crate::arch::Transfer;
use crate::ir::{FrameState, Liveness, Origin};
use crate::program::{EntryId, Program};
use crate::runtime::Startup;
use crate::unwind::Unwind;

pub(super) fn body(program: &Program, startup: &Startup, entry: EntryId) -> Body {
    let old = startup.hook.target;
    let mark = Item::new(
        Origin::default(),
        Content::Literal(program.arch.landing_mark(program.image.bytes_from(old))),
    );
    let (target, scratch) = (Target::of_transfer(program, old), Liveness::scratch_for_function(program, old));
    let jump = Item::new(Origin::default(), Content::Transfer { transfer: Transfer::Jump, target, scratch });

    let unwind = Unwind::frameless(program.frames).filter(|_| !startup.hook.is_entry_point());
    let mut body = Body { name: "__hotlink_start", alignment: 16, unwind, ..Body::default() };
    let label = body.label_next(false);
    body.entries.push((entry, label));
    body.hot.push(mark, FrameState::default());
    for inserted in &startup.code {
        body.hot.push(
            Item::inserted(inserted, None),
            FrameState { depth: inserted.depth, ..FrameState::default() },
        );
    }
    body.hot.push(jump, FrameState::default());
    body.start_sizes(program);
    body
}
