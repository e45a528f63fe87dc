//! What an unwinder would find at each address, as digests that can be compared across images.

use std::borrow::Cow;
use std::ops::Range;
use std::rc::Rc;

use foldhash::{HashMap, HashSet};
use gimli::{CfaRule, CieOrFde, EndianSlice, LittleEndian, RegisterRule, UnwindSection};
use object::elf;

use super::file::ElfFile;
use super::lsda::{self, CallSite};
use super::numbers::{digest, little_endian};

type FrameBytes<'a> = EndianSlice<'a, LittleEndian>;
type Fde<'a> = gimli::FrameDescriptionEntry<FrameBytes<'a>>;

/// `.eh_frame` in a form that gimli reads.
///
/// A CIE's augmentation may hold `B`, if return addresses are signed with the second key, and `G`, if the
/// frame has memory tags. gimli knows neither. Like `S` they carry no data, so each is replaced by that.
pub struct EhFrameBytes<'a> {
    address: u64,
    bytes: Cow<'a, [u8]>,
    /// The offset of each CIE that has one of those three letters, with the letter.
    letters: HashSet<(usize, u8)>,
}

pub struct Frames<'a> {
    letters: &'a HashSet<(usize, u8)>,
    section: gimli::EhFrame<FrameBytes<'a>>,
    bases: gimli::BaseAddresses,
    address: u64,
    cies: HashMap<usize, gimli::CommonInformationEntry<FrameBytes<'a>, usize>>,
    /// The code that each FDE covers, and its offset, by address.
    index: Vec<(Range<u64>, usize)>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Rules {
    /// How to find the caller's stack pointer and address, and whether that address is signed.
    pub caller: u64,
    pub registers: u64,
}

/// Rules that only say where on the stack things are. Registers go by their DWARF numbers.
pub struct SavedRegisters {
    /// The caller's stack pointer is this register plus the offset.
    pub base: u16,
    pub offset: i64,
    /// From there, in the order of the registers.
    pub offsets: Vec<(u16, i64)>,
    pub return_register: u16,
    pub is_signed: bool,
}

impl SavedRegisters {
    pub fn offset_of(&self, register: u16) -> Option<i64> {
        self.offsets.iter().find(|saved| saved.0 == register).map(|saved| saved.1)
    }
}

/// One FDE, evaluated.
pub struct FrameRules {
    pub range: Range<u64>,
    /// The end of each row, and its rules. Empty if they cannot be evaluated.
    pub rows: Vec<(u64, Rules)>,
    pub personality: u64,
    /// `None` without an exception table.
    pub sites: Option<Vec<CallSite>>,
}

/// Lets `remember_state` nest to any depth.
struct Storage;

impl gimli::UnwindContextStorage<usize> for Storage {
    type Rules = Vec<(gimli::Register, RegisterRule<usize>)>;
    type Stack = Vec<gimli::UnwindTableRow<usize, Self>>;
}

impl<'a> EhFrameBytes<'a> {
    pub fn of(image: &ElfFile<'a>) -> Self {
        const AUGMENTATION: usize = 9;
        let range = image.section_named(b".eh_frame").map_or(0..0, |section| section.range.clone());
        let original = image.bytes(&range).unwrap_or_default();
        let (mut bytes, mut letters, mut offset) = (Cow::from(original), HashSet::default(), 0);
        while let Some(header) =
            original.get(offset..offset + AUGMENTATION).filter(|header| header[..4] != [0; 4])
        {
            let is_cie = header[4..8] == [0; 4];
            let augmentation = original.iter().enumerate().skip(offset + AUGMENTATION);
            for (position, &letter) in augmentation.take_while(|&(_, &letter)| is_cie && letter != 0) {
                letters.extend(b"SBG".contains(&letter).then_some((offset, letter)));
                if b"BG".contains(&letter) {
                    bytes.to_mut()[position] = b'S';
                }
            }
            offset += 4 + little_endian(&header[..4]) as usize;
        }
        EhFrameBytes { address: range.start, bytes, letters }
    }
}

impl<'a> Frames<'a> {
    pub fn parse(image: &ElfFile, source: &'a EhFrameBytes) -> gimli::Result<Self> {
        let mut section = gimli::EhFrame::new(&source.bytes, LittleEndian);
        if image.machine() == elf::EM_AARCH64 {
            section.set_vendor(gimli::Vendor::AArch64);
        }
        let bases = gimli::BaseAddresses::default().set_eh_frame(source.address);
        let (mut cies, mut index) = (HashMap::default(), Vec::new());
        let mut entries = section.entries(&bases);
        while let Some(entry) = entries.next()? {
            match entry {
                CieOrFde::Cie(cie) => drop(cies.insert(cie.offset(), cie)),
                CieOrFde::Fde(partial) => {
                    let fde = partial.parse(|section, bases, offset| {
                        cies.get(&offset.0)
                            .cloned()
                            .map_or_else(|| section.cie_from_offset(bases, offset), Ok)
                    })?;
                    index.push((fde.initial_address()..fde.end_address(), fde.offset()));
                }
            }
        }
        index.retain(|(range, _)| !range.is_empty());
        index.sort_by_key(|(range, _)| range.start);
        index.dedup_by_key(|(range, _)| range.start);
        Ok(Frames { letters: &source.letters, section, bases, address: source.address, cies, index })
    }

    pub fn ranges(&self) -> impl Iterator<Item = Range<u64>> {
        self.index.iter().map(|(range, _)| range.clone())
    }

    /// The personality routines that are named directly.
    pub fn personalities(&self) -> impl Iterator<Item = u64> {
        self.cies.values().filter_map(|cie| cie.personality()?.direct().ok())
    }

    /// The FDE that a binary search finds for `address`.
    fn position(&self, address: u64) -> Option<usize> {
        let position = self.index.partition_point(|(range, _)| range.start <= address).checked_sub(1)?;
        self.index[position].0.contains(&address).then_some(position)
    }

    fn fde(&self, position: usize) -> Option<Fde<'a>> {
        let cie = |section: &gimli::EhFrame<_>, bases: &_, offset: gimli::EhFrameOffset| {
            self.cies.get(&offset.0).cloned().map_or_else(|| section.cie_from_offset(bases, offset), Ok)
        };
        self.section.fde_from_offset(&self.bases, self.index[position].1.into(), cie).ok()
    }

    /// Whether `other` has the FDE at `address`, with the same exception table, and with the same rules wherever
    /// the old instruction `remains`.
    pub fn is_kept_in(&self, other: &Frames, address: u64, remains: impl Fn(u64) -> bool) -> bool {
        let read = |frames: &Frames| {
            let fde = frames.fde(frames.position(address)?)?;
            Some((frames.evaluate(&fde), frames.exception_table(&fde)))
        };
        let (Some((old, old_table)), Some((new, new_table))) = (read(self), read(other)) else {
            return false;
        };
        let edges = old.rows.iter().chain(&new.rows).flat_map(|&(end, _)| [end - 1, end]).chain([address]);
        let mut edges = edges.filter(|&edge| old.range.contains(&edge) && remains(edge));
        (old.range.start, old.personality, old_table) == (new.range.start, new.personality, new_table)
            && (new.range.end == old.range.end
                || new.range.end > old.range.end && !remains(new.range.end - 1))
            && (old.rows == new.rows || edges.all(|edge| old.rules(edge) == new.rules(edge)))
    }

    fn exception_table(&self, fde: &Fde) -> Option<u64> {
        // A null pointer stays 0 under a relative encoding, but gimli adds the field's address to it.
        let own = self.address + fde.offset() as u64;
        let is_null = |table: &u64| *table == 0 || (own..own + fde.entry_len() as u64 + 4).contains(table);
        fde.lsda().map(gimli::Pointer::pointer).filter(|table| !is_null(table))
    }

    fn evaluate(&self, fde: &Fde<'a>) -> FrameRules {
        let personality = fde.personality().map(|pointer| (pointer.direct().is_ok(), pointer.pointer()));
        FrameRules {
            range: fde.initial_address()..fde.end_address(),
            rows: self.rows(fde).unwrap_or_default(),
            personality: digest(personality),
            sites: None,
        }
    }

    fn rows(&self, fde: &Fde<'a>) -> gimli::Result<Vec<(u64, Rules)>> {
        let expression = |expression: &gimli::UnwindExpression<usize>| {
            digest(expression.get(&self.section).map(|bytes| bytes.0.slice()).ok())
        };
        let has_letter = |letter| self.letters.contains(&(fde.cie().offset(), letter));
        let [is_signal_frame, has_second_key, has_tags] = b"SBG".map(has_letter);
        let mut context = gimli::UnwindContext::<usize, Storage>::new_in();
        let (mut table, mut rows) = (fde.rows(&self.section, &self.bases, &mut context)?, Vec::new());
        while let Some(row) = table.next_row()? {
            let frame = match row.cfa() {
                CfaRule::RegisterAndOffset { register, offset } => digest((register.0, offset)),
                CfaRule::Expression(bytes) => expression(bytes),
            };
            let return_register = fde.cie().return_address_register();
            // glibc's `rawmemchr` names a return register that it has yet to fill, so a thunk to it need not agree.
            let mut rules = Rules {
                caller: digest((frame, is_signal_frame)),
                registers: digest((return_register.0, row.saved_args_size(), has_tags)),
            };
            for (register, rule) in row.registers() {
                // Only the state of AArch64's return address signing is ever a constant.
                let finds_caller = *register == return_register || matches!(rule, RegisterRule::Constant(_));
                let rule = match rule {
                    // These are what no rule means.
                    RegisterRule::SameValue | RegisterRule::Constant(0) => continue,
                    RegisterRule::Expression(bytes) => (0, expression(bytes)),
                    RegisterRule::ValExpression(bytes) => (1, expression(bytes)),
                    RegisterRule::Offset(offset) => (2, *offset as u64),
                    RegisterRule::ValOffset(offset) => (3, *offset as u64),
                    RegisterRule::Register(other) => (4, other.0.into()),
                    RegisterRule::Constant(value) => (5, digest((value, has_second_key))),
                    _ => (6, 0),
                };
                // Rules come in no order, so they are summed.
                let sum = if finds_caller { &mut rules.caller } else { &mut rules.registers };
                *sum = sum.wrapping_add(digest((register.0, rule)));
            }
            if row.start_address() < row.end_address() {
                rows.push((row.end_address(), rules));
            }
        }
        Ok(rows)
    }

    fn saved(&self, address: u64) -> Option<SavedRegisters> {
        let (fde, mut context) =
            (self.fde(self.position(address)?)?, gimli::UnwindContext::<usize, Storage>::new_in());
        let row = fde.unwind_info_for_address(&self.section, &self.bases, &mut context, address).ok()?;
        let &CfaRule::RegisterAndOffset { register, offset } = row.cfa() else { return None };
        let (mut offsets, mut is_signed) = (Vec::new(), false);
        for (register, rule) in row.registers() {
            match *rule {
                RegisterRule::Offset(offset) => offsets.push((register.0, offset)),
                RegisterRule::Constant(state) => is_signed = state != 0,
                RegisterRule::SameValue => {}
                _ => return None,
            }
        }
        offsets.sort_unstable();
        let return_register = fde.cie().return_address_register().0;
        (!self.letters.contains(&(fde.cie().offset(), b'S'))).then_some(SavedRegisters {
            base: register.0,
            offset,
            offsets,
            return_register,
            is_signed,
        })
    }

    /// Whether the search table that `PT_GNU_EH_FRAME` names lists exactly the FDEs.
    pub fn has_right_search_table(&self, image: &ElfFile) -> bool {
        let check = || {
            let segment = image.segment(elf::PT_GNU_EH_FRAME)?;
            let bases = self.bases.clone().set_eh_frame_hdr(segment.range.start);
            let header =
                gimli::EhFrameHdr::new(image.bytes(&segment.range)?, LittleEndian).parse(&bases, 8).ok()?;
            let table = header.table()?;
            let mut entries = table.iter(&bases);
            for (range, offset) in &self.index {
                let (start, fde) = entries.next().ok()??;
                ((start.pointer(), fde.pointer()) == (range.start, self.address + *offset as u64))
                    .then_some(())?;
            }
            Some(header.eh_frame_ptr().pointer() == self.address && entries.next().ok()?.is_none())
        };
        self.index.is_empty() || check() == Some(true)
    }
}

/// Looks addresses up, and keeps the FDEs that it has evaluated.
pub struct Unwinder<'u> {
    image: &'u ElfFile<'u>,
    frames: &'u Frames<'u>,
    known: HashMap<usize, Rc<FrameRules>>,
    last: Option<Rc<FrameRules>>,
    saved: HashMap<Rules, Option<Rc<SavedRegisters>>>,
}

impl<'u> Unwinder<'u> {
    pub fn new(image: &'u ElfFile<'u>, frames: &'u Frames<'u>) -> Self {
        Unwinder { image, frames, known: HashMap::default(), last: None, saved: HashMap::default() }
    }

    pub fn frame(&mut self, address: u64) -> Option<&FrameRules> {
        if self.last.as_ref().is_none_or(|last| !last.range.contains(&address)) {
            let position = self.frames.position(address)?;
            if !self.known.contains_key(&position) {
                let fde = self.frames.fde(position)?;
                let table = self.frames.exception_table(&fde);
                let sites = table.map(|table| {
                    lsda::read(self.image, table, fde.initial_address()..fde.end_address())
                        .unwrap_or_default()
                });
                self.known.insert(position, Rc::new(FrameRules { sites, ..self.frames.evaluate(&fde) }));
            }
            self.last = self.known.get(&position).cloned();
        }
        self.last.as_deref()
    }

    pub fn rules(&mut self, address: u64) -> Option<Rules> {
        self.frame(address)?.rules(address)
    }

    pub fn saved(&mut self, address: u64) -> Option<Rc<SavedRegisters>> {
        let rules = self.rules(address)?;
        self.saved.entry(rules).or_insert_with(|| self.frames.saved(address).map(Rc::new)).clone()
    }
}

impl FrameRules {
    pub fn rules(&self, address: u64) -> Option<Rules> {
        Some(self.rows.get(self.rows.partition_point(|&(end, _)| end <= address))?.1)
    }

    pub fn landing_pads(&self) -> impl Iterator<Item = u64> {
        self.sites.iter().flatten().filter_map(|site| Some(site.handler?.pad))
    }

    /// What an exception at `address` does: `None` ends the program, and `Some(None)` goes on to the caller.
    pub fn handler(&self, address: u64) -> Option<Option<lsda::Handler>> {
        let Some(sites) = &self.sites else { return Some(None) };
        let site = sites.get(sites.partition_point(|site| site.range.end <= address))?;
        site.range.contains(&address).then_some(site.handler)
    }
}
