//! Everything loaded that is not code must be as it was, apart from the words that hold addresses.

use std::ops::Range;

use object::read::elf::{RelrIterator, Sym};
use object::{LittleEndian as LE, elf};
use rayon::prelude::*;

use super::image::{Image, Relocation, Section, Segment, little_endian};
use super::isa::{self, Stored};
use super::sweep::Survey;
use super::{Both, Claim, Fault, Findings, Pointer, Subject};

pub const CHANGED: &str = "data has changed that is not a reference to moved code";

/// These are written anew. The unwind tables are checked by what they mean.
const REWRITTEN: [&[u8]; 3] = [b".eh_frame", b".eh_frame_hdr", b".note.gnu.build-id"];

const ADDRESS_TAGS: [elf::DynamicTag; 12] = [
    elf::DT_INIT,
    elf::DT_FINI,
    elf::DT_SYMTAB,
    elf::DT_STRTAB,
    elf::DT_HASH,
    elf::DT_GNU_HASH,
    elf::DT_VERSYM,
    elf::DT_VERNEED,
    elf::DT_VERDEF,
    elf::DT_RELA,
    elf::DT_JMPREL,
    elf::DT_RELR,
];

pub fn relocated_sections(images: Both<&Image>) -> Vec<Both<Range<u64>>> {
    let relocated = |old: &Section| {
        let stays = images
            .new
            .section_at(old.range.start)
            .is_some_and(|new| new.range == old.range && new.name == old.name);
        let new = images.new.section_named(old.name).filter(|_| !stays && !old.is_code)?;
        Some(Both { old: old.range.clone(), new: new.range.clone() })
    };
    images.old.sections.iter().filter_map(relocated).collect()
}

/// What the start-up code and the probes name first: the counters, or else the start of the code on huge pages.
pub fn runtime_data(images: Both<&Image>) -> Option<Range<u64>> {
    const HUGE_PAGE: u64 = 2 << 20;
    let is_added =
        |load: &&Segment| load.kind == elf::PT_LOAD && images.old.load_at(load.range.start).is_none();
    let added = || images.new.segments.iter().filter(is_added).filter(|load| load.range.start >= 0x1000);
    let counters = added().find(|load| load.flags & elf::PF_W.0 != 0).map(|load| load.range.clone());
    let huge =
        added().find(|load| load.flags & elf::PF_X.0 != 0 && load.range.start.is_multiple_of(HUGE_PAGE));
    counters.or(huge.map(|load| load.range.start..load.range.start + 1))
}

impl Subject<'_> {
    fn follow(&self, address: u64) -> Both<u64> {
        let section = self.relocated.iter().find(|section| section.old.contains(&address));
        Both {
            old: address,
            new: section.map_or(address, |Both { old, new }| address - old.start + new.start),
        }
    }
}

/// Memory keeps its permissions, and the loader finds what it did.
pub(super) fn check_segments(subject: &Subject) -> Result<(), Fault> {
    let Both { old, new } = subject.images;
    let kept = old.sections.iter().filter(|section| !REWRITTEN.contains(&section.name));
    let ends = kept.flat_map(|section| [section.range.start, section.range.end - 1]);
    let zeroed = old.segments.iter().filter(|segment| {
        segment.kind == elf::PT_LOAD && segment.range.end - segment.range.start > segment.bytes.len() as u64
    });
    for at in ends.chain(zeroed.map(|segment| segment.range.end - 1)).map(|address| subject.follow(address)) {
        let flags = |image: &Image, address| {
            image.load_at(address).map(|load| (load.flags, image.memory(address).is_empty()))
        };
        if flags(new, at.new).is_none() || !at.differ() && flags(old, at.old) != flags(new, at.new) {
            return Err(Fault::at(at, "the memory is not mapped as it was"));
        }
    }
    const STABLE: [elf::ProgramType; 6] = [
        elf::PT_DYNAMIC,
        elf::PT_INTERP,
        elf::PT_TLS,
        elf::PT_GNU_RELRO,
        elf::PT_GNU_STACK,
        elf::PT_GNU_PROPERTY,
    ];
    for segment in old.segments.iter().filter(|segment| STABLE.contains(&segment.kind)) {
        let at = if segment.bytes.is_empty() {
            Both::same(segment.range.start)
        } else {
            subject.follow(segment.range.start)
        };
        let traits =
            |segment: &Segment| (segment.kind, segment.flags, segment.range.end - segment.range.start);
        if !new.segments.iter().any(|other| other.range.start == at.new && traits(other) == traits(segment)) {
            return Err(Fault::at(at, "a program header has changed"));
        }
    }
    Ok(())
}

/// The bytes of the old image that may change.
#[derive(Default)]
struct Fields {
    /// The address and size of each word that holds an address.
    pointers: Vec<(u64, u8)>,
    /// Those that the loader finds its tables through.
    tables: Vec<u64>,
    /// What no behaviour depends on: symbols' sizes and section numbers.
    free: Vec<Range<u64>>,
    /// Words that the loader overwrites. Instrumentation fills one in when it hooks a constructor.
    overwritten: Vec<Range<u64>>,
}

/// `explained` holds the jump tables that are checked elsewhere. Returns the objects that have changed in
/// another way, and so must be tables of distances between labels.
pub(super) fn check(
    subject: &Subject,
    survey: &Survey,
    mut explained: Vec<Range<u64>>,
    found: &mut Findings,
) -> Result<Vec<Range<u64>>, Fault> {
    let Both { old, new } = subject.images;
    let data = old.sections.iter().filter(|section| !section.is_code && !REWRITTEN.contains(&section.name));
    let ranges: Vec<_> =
        data.map(|section| section.range.clone()).chain(subject.units.islands.iter().cloned()).collect();
    let mut fields = Fields::default();
    ranges.iter().for_each(|range| fields.add_relocated(old, range.clone()));
    old.sections.iter().for_each(|section| fields.add_loader_table(old, section));
    fields.pointers.par_sort_unstable();
    fields.pointers.dedup();

    for &(address, size) in &fields.pointers {
        let site = subject.follow(address);
        let (Some(before), Some(after)) = (old.unsigned(site.old, size), new.unsigned(site.new, size)) else {
            continue;
        };
        let value = Both { old: before, new: after };
        if fields.tables.contains(&address) && !old.is_code(before) && value != subject.follow(before) {
            return Err(Fault::at(site, "the loader is not pointed at its table"));
        }
        subject.check_pointer(Pointer { value, site }, found)?;
    }
    let entry = subject.images.map(Image::entry_point);
    if entry.old != 0 || entry.differ() {
        subject.check_pointer(Pointer { value: entry, site: entry }, found)?;
    }

    explained
        .extend(fields.pointers.iter().map(|&(address, size)| address..address.saturating_add(size.into())));
    explained.extend(fields.free);
    explained.extend(fields.overwritten.into_iter().filter(|_| subject.runtime_data.is_some()));
    explained.par_sort_unstable_by_key(|range| range.start);
    ranges.iter().for_each(|range| claim_lost_entries(subject, survey, range.clone(), &explained, found));
    let objects = ranges.into_par_iter().map(|range| changed_objects(subject, range, &explained));
    Ok(Fault::first(objects.collect())?.concat())
}

/// A reference that is neither a pointer nor in a jump table stays as it is, so its entry must too.
fn claim_lost_entries(
    subject: &Subject,
    survey: &Survey,
    range: Range<u64>,
    explained: &[Range<u64>],
    found: &mut Findings,
) {
    const TABLE_SIZE: u64 = 64 << 10;
    let is_explained = |site| {
        explained[..explained.partition_point(|field| field.start <= site)]
            .last()
            .is_some_and(|field| field.contains(&site))
    };
    let image = subject.images.old;
    let is_pointer = |kind| matches!(isa::stored_by(image.machine(), kind), Stored::Pointer(_));
    for &Relocation { site, target, kind, names_code, names_function } in image.relocations_in(range) {
        if is_pointer(kind) || is_explained(site) {
            continue;
        }
        // With no function's name to go by, it may be a distance from the nearest address that code takes.
        let base =
            survey.taken_up_to(site).filter(|base| names_code && !names_function && site - base < TABLE_SIZE);
        let targets = base.map(|base| target.wrapping_sub(site - base)).into_iter().chain([target]);
        let lost = targets.filter(|&target| subject.is_lost_entry(target)).map(Both::same);
        found.claims.extend(lost.map(|at| Claim { at, is_indirect: true, from: Both::same(site) }));
    }
}

fn changed_objects(
    subject: &Subject,
    range: Range<u64>,
    explained: &[Range<u64>],
) -> Result<Vec<Range<u64>>, Fault> {
    let start = subject.follow(range.start);
    let (old, new) =
        (subject.images.old.bytes(&range).unwrap_or_default(), subject.images.new.memory(start.new));
    let mut explained = &explained[explained.partition_point(|field| field.end <= range.start)..];
    let mut objects: Vec<Range<u64>> = Vec::new();
    if new.starts_with(old) {
        return Ok(objects);
    }
    let changed = (range.start..).zip(old.iter().zip(new)).filter(|(_, (old, new))| old != new);
    for (address, _) in changed {
        explained = &explained[explained.iter().take_while(|field| field.end <= address).count()..];
        if explained.first().into_iter().chain(objects.last()).any(|field| field.contains(&address)) {
            continue;
        }
        let known = &subject.units.objects;
        let earlier = known[..known.partition_point(|object| object.start <= address)].iter().rev();
        let object = earlier.take(8).find(|object| object.contains(&address));
        objects.push(object.ok_or(Fault::at(subject.follow(address), CHANGED))?.clone());
    }
    Ok(objects)
}

impl Fields {
    fn add_relocated(&mut self, image: &Image, range: Range<u64>) {
        for relocation in image.relocations_in(range).iter().filter(|relocation| relocation.names_code) {
            if let Stored::Pointer(size) = isa::stored_by(image.machine(), relocation.kind)
                && image.unsigned(relocation.site, size) == Some(relocation.target)
            {
                self.pointers.push((relocation.site, size));
            }
        }
    }

    fn add_loader_table(&mut self, image: &Image, section: &Section) {
        let records =
            |size: usize| (section.range.start..).step_by(size).zip(section.bytes.chunks_exact(size));
        match section.kind {
            elf::SHT_RELA => {
                for (address, record) in records(24) {
                    let (site, addend) = (little_endian(&record[..8]), little_endian(&record[16..]));
                    let kind = elf::RelocationType(little_endian(&record[8..12]) as u32);
                    if isa::stored_by(image.machine(), kind) == Stored::Addend {
                        self.pointers.push((address + 16, 8));
                        match image.unsigned(site, 8) == Some(addend) {
                            true => self.pointers.push((site, 8)),
                            false => self.overwritten.push(site..site.saturating_add(8)),
                        }
                    }
                }
            }
            elf::SHT_RELR | elf::SHT_ANDROID_RELR => {
                let words = object::pod::slice_from_all_bytes(section.bytes).unwrap_or_default();
                self.pointers
                    .extend(RelrIterator::<elf::FileHeader64<LE>>::new(LE, words).map(|site| (site, 8)));
            }
            elf::SHT_DYNSYM => {
                let symbols: &[elf::Sym64<LE>] =
                    object::pod::slice_from_all_bytes(section.bytes).unwrap_or_default();
                let is_defined =
                    |symbol: &elf::Sym64<LE>| (1..elf::SHN_LORESERVE).contains(&symbol.st_shndx(LE).0);
                for ((address, _), symbol) in
                    records(24).zip(symbols).filter(|(_, symbol)| is_defined(symbol))
                {
                    self.free.push(address + 6..address + 8);
                    self.free.extend(
                        Some(address + 16..address + 24).filter(|_| image.is_code(symbol.st_value(LE))),
                    );
                    self.pointers.extend(Some((address + 8, 8)).filter(|_| symbol.st_type() != elf::STT_TLS));
                }
            }
            elf::SHT_DYNAMIC => {
                for (address, record) in records(16) {
                    if ADDRESS_TAGS.contains(&elf::DynamicTag(little_endian(&record[..8]) as i64)) {
                        self.pointers.push((address + 8, 8));
                        self.tables.push(address + 8);
                    }
                }
            }
            // Without a load address to add, these slots need no relocation.
            _ if section.name.starts_with(b".got") && !image.is_position_independent() => {
                self.pointers.extend(records(8).map(|(address, _)| (address, 8)));
            }
            _ => {}
        }
    }
}
