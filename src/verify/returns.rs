//! A return address is a value that the program can see. It may look it up in a table, as OCaml's collector does,
//! or read the bytes there.

use std::ops::Range;

use foldhash::{HashMap, HashSet};
use rayon::prelude::*;

use super::both::Both;
use super::claim::{MovedCall, PointerPair};
use super::data::{CodeWord, DataUses};
use super::isa::{Flow, InsnDecoder};
use super::mismatch::Mismatch;
use super::peek::{Examiner, Peek};
use super::read::{ElfFile, Relocation};
use super::rewrite::Rewrite;
use super::survey::Survey;

/// A name for the address after a call must lead to the end of every copy of that call. Returns how many
/// calls stay undecided.
pub fn check_named(
    rewrite: &Rewrite,
    survey: &Survey,
    data: &DataUses,
    pointers: &[PointerPair],
    calls: &[MovedCall],
) -> Result<usize, Mismatch> {
    let image = rewrite.images.old;
    let ends: HashSet<u64> = calls.iter().map(|call| call.end.old).collect();
    let follows_call = |address| ends.contains(&address) && rewrite.tiles.function_at(address).is_none();

    // The entry point is a pointer whose site is itself.
    let in_code = pointers
        .iter()
        .filter(|pointer| image.is_code(pointer.site.old) && pointer.site != pointer.value)
        .copied();
    // A copy computes old labels, and its indirect jumps go on in the old code.
    let is_label = |pointer: &PointerPair| {
        let [user, owner] =
            [pointer.site.old, pointer.value.old - 1].map(|address| survey.group_at(rewrite, address));
        rewrite.keeps_old_code && user == owner && survey.jumps_indirectly(owner)
    };
    let in_code = in_code.filter(|pointer| follows_call(pointer.value.old) && !is_label(pointer));
    let in_words = (data.words.iter())
        .filter(|word| follows_call(word.value.old) && !is_in_jump_table(rewrite, survey, data, word))
        .map(|word| PointerPair { value: word.value, site: Both::same(word.address) });
    // Compilers put their own distances between labels in read-only data, or else in an object that has changed.
    let is_foreign = |distance: &&Relocation| {
        let section = image.section_at(distance.site).map_or(&[][..], |section| section.name);
        distance.names_code
            && !section.starts_with(b".rodata")
            && !data.changed_objects.iter().any(|object| object.contains(&distance.site))
    };
    let in_distances = (data.distances.iter().filter(is_foreign))
        .map(|distance| PointerPair { value: Both::same(distance.target), site: Both::same(distance.site) });

    let mut names = HashMap::<u64, Vec<PointerPair>>::default();
    for name in in_code.chain(in_words).chain(in_distances).filter(|name| follows_call(name.value.old)) {
        names.entry(name.value.old).or_default().push(name);
    }
    let check = |call: &MovedCall| {
        let name = names.get(&call.end.old)?.iter().filter(|name| name.value != call.end).min()?;
        let problem = "the call no longer returns to the address that is named";
        Some((Mismatch::at(call.site, problem).from(name.site), call.end.old))
    };
    // With neither symbols nor FDEs, the name may as well mean a function that follows a call which never returns.
    let is_in_gap = |address| rewrite.tiles.at(address).is_some_and(|tile| tile.is_gap);
    let is_doubtful = |(mismatch, end): &(Mismatch, u64)| {
        is_in_gap(mismatch.at.old) || rewrite.keeps_old_code && is_in_gap(*end)
    };
    let (doubtful, certain): (Vec<_>, Vec<_>) = calls.par_iter().filter_map(check).partition(is_doubtful);
    certain.into_iter().map(|(mismatch, _)| mismatch).min().map_or(Ok(doubtful.len()), Err)
}

/// Whether a word lies in a row of pointers to code, whose start the function takes that it points into.
fn is_in_jump_table(rewrite: &Rewrite, survey: &Survey, data: &DataUses, word: &CodeWord) -> bool {
    const NEARBY_ENTRIES: u64 = 256;
    let group = survey.group_at(rewrite, word.value.old - 1);
    let is_unbroken = |start: u64| {
        data.words_in(start..word.address).len() as u64 * u64::from(word.size) == word.address - start
    };
    // A number in other code may lie within the table by chance.
    let earlier = survey.taken[..survey.taken.partition_point(|taken| taken.0 <= word.address)].iter().rev();
    let mut in_row = earlier.take_while(|&&(start, _)| is_unbroken(start));
    // Without symbols, a cold part may not be known as one. Other entries then show whose table it is.
    let leads_into = |start: u64, taker: usize| {
        let words = data.words_in(start..word.address + NEARBY_ENTRIES * u64::from(word.size));
        rewrite.keeps_old_code
            && words.iter().any(|other| survey.group_at(rewrite, other.value.old - 1) == taker)
    };
    in_row.any(|&(start, tile)| {
        let taker = survey.group_of(tile);
        survey.jumps_indirectly(taker) && (taker == group || leads_into(start, taker))
    })
}

/// What a callee reads after a call must be unchanged. Returns how many calls stay undecided.
pub fn check_bytes_after<'a>(rewrite: &Rewrite<'a>, calls: &[MovedCall]) -> Result<usize, Mismatch> {
    const BATCH: usize = 64;
    // An inlined callee has been shown not to use its return address.
    // The call of an undefined weak function leads to no code.
    let runs_code = |call: &MovedCall| call.callee.is_none_or(|callee| rewrite.images.old.is_code(callee));
    let calls: Vec<_> = calls.iter().filter(|call| call.end.new != 0 && runs_code(call)).collect();
    let mut callees: Vec<_> = calls.iter().filter_map(|call| Some((call.callee?, call.link))).collect();
    callees.par_sort_unstable();
    callees.dedup();
    let peeks = rewrite.each(callees.chunks(BATCH).collect(), |decoder, batch| {
        let mut examiner = Examiner::new(rewrite, decoder);
        batch.iter().map(|&(entry, link)| examiner.examine(entry, link)).collect::<Vec<_>>()
    });
    let peeks: HashMap<_, _> = callees.iter().copied().zip(peeks.into_iter().flatten()).collect();

    let unknown = Peek { takes_address: true, ..Peek::default() };
    let outcomes = rewrite.each(calls.chunks(BATCH).collect(), |decoder, batch| {
        batch.iter().try_fold(0, |undecided, call| {
            let peek = call.callee.map_or(&unknown, |callee| &peeks[&(callee, call.link)]);
            let has_changed = |offsets: &Range<u64>| {
                let read = |image: &ElfFile<'a>, end: u64| {
                    image.bytes(&(end.wrapping_add(offsets.start)..end.wrapping_add(offsets.end)))
                };
                read(rewrite.images.old, call.end.old) != read(rewrite.images.new, call.end.new)
            };
            let has_lost_data = has_lost_data(rewrite, decoder, call.end);
            if peek.reads.iter().any(has_changed) || has_lost_data && peek.takes_address {
                return Err(Mismatch::at(
                    call.end,
                    "the callee may read the bytes after its call, and they differ",
                )
                .from(call.site));
            }
            Ok(undecided + usize::from(has_lost_data && peek.is_partial))
        })
    });
    Ok(Mismatch::first(outcomes)?.into_iter().sum())
}

/// Whether a no-op is gone from after a call, and had an operand. Assemblers and linkers pad with zeros there.
fn has_lost_data(rewrite: &Rewrite, decoder: &mut dyn InsnDecoder, end: Both<u64>) -> bool {
    let Both { old, new } = rewrite.images;
    let nop = decoder.decode(old, end.old);
    let bytes = old.bytes(&(end.old..nop.end())).unwrap_or_default();
    nop.flow == Flow::Nop
        && nop.has_payload
        && !new.memory(end.new).starts_with(bytes)
        && !rewrite.tiles.ends_at(end.old)
}
