//! The body that runs hotlink's start-up code, and goes on to the file's own.

use super::{Body, Content, Item, Target};
use crate::arch::Transfer;
use crate::ir::Liveness;
use crate::program::{EntryId, Program};
use crate::runtime::Startup;
use crate::unwind::Unwind;

pub(super) fn body(program: &Program, startup: &Startup, entry: EntryId) -> Body {
    let old = startup.hook.target;
    let mark = Item::new(0, Content::Literal(program.arch.landing_mark(program.image.bytes_from(old))));
    let (target, scratch) = (Target::of_transfer(program, old), Liveness::scratch_for_function(program, old));
    let jump = Item::new(0, Content::Transfer { transfer: Transfer::Jump, target, scratch });
    let code = startup.code.iter().map(|inserted| Item::inserted(inserted, None));

    let unwind = Unwind::frameless(program.frames).filter(|_| !startup.hook.is_entry_point());
    let mut body = Body { name: "__hotlink_start", alignment: 16, unwind, ..Body::default() };
    let label = body.label_next(false);
    body.entries.push((entry, label));
    body.hot.items.extend([mark].into_iter().chain(code).chain([jump]));
    body.start_sizes(program);
    body
}
