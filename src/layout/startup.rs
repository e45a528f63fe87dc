//! The bodies that run hotlink's start-up code, and go on to the file's own.

use super::{Body, Content, Item, Target};
use crate::arch::Transfer;
use crate::arch::micro::Micro;
use crate::ir::{FrameState, Inserted, Liveness, Origin};
use crate::program::{EntryId, Program};
use crate::runtime::Hook;
use crate::unwind::{StateId, Unwind};

pub(super) fn body(program: &Program, hook: &Hook, code: &[Inserted], entry: EntryId) -> Body {
    let (first, last) = match *hook {
        Hook::EntryPoint => leading_to(program, program.image.entry_point()),
        Hook::Constructor { target, .. } => leading_to(program, target),
        Hook::NewConstructor => (Content::Micro(Micro::Enter, None), Content::Micro(Micro::Return, None)),
    };
    let (unwind, rules) = match hook {
        Hook::EntryPoint => rules_at_entry_point(program).unzip(),
        _ => (Unwind::frameless(program.frames), None),
    };
    let frame = |depth| FrameState { rules: rules.unwrap_or_default(), depth, alteration: None };

    let mut body = Body { name: "__hotlink_start", alignment: 16, unwind, ..Body::default() };
    let label = body.label_next(false);
    body.entries.push((entry, label));
    body.hot.push(Item::new(Origin::default(), first), frame(0));
    code.iter().for_each(|inserted| body.hot.push(Item::inserted(inserted, None), frame(inserted.depth)));
    body.hot.push(Item::new(Origin::default(), last), frame(0));
    body.start_sizes(program);
    body
}

/// The first and the last instruction of code that stands in for the function at `old`.
fn leading_to(program: &Program, old: u64) -> (Content, Content) {
    let (target, scratch) = (Target::of_transfer(program, old), Liveness::scratch_for_function(program, old));
    (
        Content::Literal(program.arch.landing_mark(program.image.bytes_from(old))),
        Content::Transfer { transfer: Transfer::Jump, target, scratch },
    )
}

/// Nothing called the entry point, and its own rules say so.
fn rules_at_entry_point(program: &Program) -> Option<(Unwind, StateId)> {
    let address = program.image.entry_point();
    let range = &program.fragment_at(address)?.range;
    let unwind = Unwind::read(program.image, program.frames, std::slice::from_ref(range)).ok()??;
    let rules = unwind.rows.at(address).filter(|_| unwind.handlers.is_none())?;
    Some((unwind, rules))
}
