//! Prepares a slab's ranks for a new process.
//!
//! A function takes its rank only while that is 0, so each process must start with none. The ranks of the last one are
//! first folded into the least so far. That makes the profile the same in whatever order the runs came.

use super::state::Places;
use crate::arch::micro::Micro::Add;
use crate::arch::micro::Relation::{Less, NotEqual, NotLess};
use crate::profile::counts::{Header, RANK_SIZE};
use crate::runtime::script::Script;
use crate::runtime::script::Value::WordAt;

/// The offsets of a rank's words.
const LATEST: u8 = 0;
const LEAST: u8 = 8;

/// `map` replaces the slab. The clock runs on, so that a forked child's work does not look like start-up.
pub fn carry_over(script: &mut Script, at: Places, map: impl FnOnce(&mut Script)) {
    script.scope(|script| {
        let cursor = script.variable(at.slab);
        script.update(cursor, Add, at.field(Header::TABLE_SIZE));
        let clock = script.variable(WordAt(cursor, 0));
        map(script);
        script.store_word(cursor, 0, clock);

        let end = script.variable(cursor);
        script.update(end, Add, at.field(Header::RANKS_SIZE));
        script.step(cursor, RANK_SIZE as i32);
        script.repeat_while(cursor, Less, end, |script| {
            let (latest, least) = (WordAt(cursor, LATEST), WordAt(cursor, LEAST));
            script.when(latest, NotEqual, 0, |script| {
                let beaten = script.label();
                script.when(least, NotEqual, 0, |script| script.jump_if(latest, NotLess, least, beaten));
                script.store_word(cursor, LEAST, latest);
                script.bind(beaten);
                script.store_word(cursor, LATEST, 0);
            });
            script.step(cursor, RANK_SIZE as i32);
        });
    });
}
