//! `-Map`: making the host's map true of the rewritten file, in the host's own format.
//!
//! A moved function is cut out of its input section. Each piece of new code is listed where it now lies, as an
//! input section of the file that it came from. A section that hotlink wrote afresh is listed without its inputs.

mod format;

use std::borrow::Cow;
use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use foldhash::HashMap;
use object::LittleEndian as LE;
use object::elf::STT_FUNC;

use self::format::{Entry, Format, Row};
use crate::elf::{Image, Section};
use crate::emit::SymbolEdits;
use crate::profile::names::readable;

/// Stands for the input file of code that came from none.
pub const OURS: &str = "<hotlink>";

/// New code, under one name or several.
struct Piece<'a> {
    end: u64,
    names: Vec<&'a [u8]>,
    file: &'a str,
}

struct Amender<'a> {
    format: Format,
    keeps_names_mangled: bool,
    /// By address.
    pieces: BTreeMap<u64, Piece<'a>>,
    /// The addresses of which the host's rows are no longer true, in order and without overlap.
    outdated: Vec<Range<u64>>,
    text: String,
}

pub fn amend(
    map: &[u8],
    before: &Image,
    after: &Image,
    edits: &SymbolEdits,
    keeps_names_mangled: bool,
) -> Vec<u8> {
    let map = String::from_utf8_lossy(map);
    let format = Format::of(&map);
    let (head, rows, tail) = format.parse(&map);
    let pieces = pieces(&rows, before, edits);
    let outdated = outdated(&pieces, before, edits);
    let mut amender = Amender { format, keeps_names_mangled, pieces, outdated, text: head.into() };

    let (mut old, mut new) = (by_name(before), by_name(after));
    for block in rows.chunk_by(|_, next| !matches!(next.entry, Some((Entry::Section(_), _)))) {
        let name = if let Some((Entry::Section(name), _)) = block[0].entry { name } else { "" };
        let take = |sections: &mut Sections| sections.get_mut(name.as_bytes())?.pop_front();
        match (take(&mut old).map(|index| &before.sections[index]), take(&mut new)) {
            (Some(old), new) => amender.section(block, old, new.map(|index| &after.sections[index])),
            (None, _) if name == "PHDR" => amender.program_headers(&block[0], after),
            (None, _) => amender.text.extend(block.iter().map(|row| row.text)),
        }
    }
    // GNU ld leaves out such sections as the symbol table, and so do we.
    let is_added = |section: &&Section| section.index != 0 && !old.contains_key(section.name);
    for section in after.sections.iter().filter(is_added) {
        amender.text += if format == Format::Gnu { "\n" } else { "" };
        amender.header(section);
        amender.contents(&[], section);
    }
    (amender.text + tail).into()
}

impl<'a> Amender<'a> {
    /// `block` has the host's rows for the section `old`.
    fn section(&mut self, block: &[Row<'a>], old: &Section, new: Option<&Section>) {
        // The host's row includes the room, if that lies in this section.
        let listed = block[0].entry.as_ref().map(|(_, range)| range.end - range.start);
        match new {
            Some(new) if new.range() == old.range() && (!new.is_code() || listed == Some(new.size)) => {
                self.text += block[0].text
            }
            Some(new) => self.header(new),
            None => {}
        }
        match new {
            Some(new) if new.is_code() && new.address == old.address => self.contents(&block[1..], new),
            Some(new) if new.range() == old.range() => {
                self.text.extend(block[1..].iter().map(|row| row.text))
            }
            _ => {
                let is_general = |row: &&Row| row.entry.is_none() && !row.text.contains("relaxing)");
                self.text.extend(block.iter().filter(is_general).map(|row| row.text));
                new.inspect(|new| self.contents(&[], new));
            }
        }
    }

    fn header(&mut self, section: &Section) {
        let name = String::from_utf8_lossy(section.name);
        self.text += &self.format.write(Entry::Section(&name), &section.range(), section.alignment);
    }

    /// mold lists them as a section.
    fn program_headers(&mut self, row: &Row, after: &Image) {
        let start = row.entry.as_ref().map_or(0, |(_, range)| range.start);
        let size = after.segments.len() as u64 * u64::from(after.header.e_phentsize.get(LE));
        self.text += &self.format.write(Entry::Section("PHDR"), &(start..start + size), 8);
    }

    /// Merges what is still true in `rows` with the new code in the section.
    fn contents(&mut self, rows: &[Row<'a>], section: &Section) {
        let mut listed: Vec<(u64, Cow<str>)> = Vec::new();
        // A row without an address stays behind the one before it, and the last ones stay at the end.
        let count = rows.iter().rposition(|row| row.entry.is_some()).map_or(0, |last| last + 1);
        let mut address = section.address;
        for Row { text, entry } in &rows[..count] {
            let Some((entry, range)) = entry else {
                listed.push((address, (*text).into()));
                continue;
            };
            address = range.start;
            let is_symbol = matches!(entry, Entry::Symbol(_));
            let extent = if is_symbol { address..address + 1 } else { range.clone() };
            let left = self.still_true(&extent, section.range().end + u64::from(is_symbol));
            if extent.is_empty() || left == [extent] {
                listed.push((address, (*text).into()));
            } else {
                listed
                    .extend(left.iter().map(|part| (part.start, self.format.write(*entry, part, 1).into())));
            }
        }
        let pieces = self.pieces.range(section.range()).filter(|_| section.is_code());
        listed.extend(pieces.map(|(&start, piece)| (start, self.piece(start, piece).into())));
        listed.sort_by_key(|(address, _)| *address);
        self.text.extend(listed.into_iter().map(|(_, text)| text));
        self.text.extend(rows[count..].iter().map(|row| row.text));
    }

    fn piece(&self, start: u64, Piece { end, names, file }: &Piece) -> String {
        let section = format!(".text.{}", String::from_utf8_lossy(names[0]));
        let mut text = self.format.write(Entry::Input { file, section: &section }, &(start..*end), 1);
        for name in names {
            let name =
                if self.keeps_names_mangled { String::from_utf8_lossy(name).into() } else { readable(name) };
            text += &self.format.write(Entry::Symbol(&name), &(start..*end), 1);
        }
        text
    }

    /// The parts of `range` below `limit` that are not outdated.
    fn still_true(&self, range: &Range<u64>, limit: u64) -> Vec<Range<u64>> {
        let (mut start, end) = (range.start, range.end.min(limit));
        let first = self.outdated.partition_point(|cut| cut.end <= start);
        let mut parts = Vec::new();
        for cut in self.outdated[first..].iter().take_while(|cut| cut.start < end) {
            parts.push(start..cut.start);
            start = cut.end;
        }
        parts.push(start..end);
        parts.retain(|part| !part.is_empty());
        parts
    }
}

/// The indices of the sections of each name.
type Sections<'a> = HashMap<&'a [u8], VecDeque<usize>>;

fn by_name<'a>(image: &Image<'a>) -> Sections<'a> {
    let mut sections = Sections::default();
    for section in image.sections.iter().skip(1) {
        sections.entry(section.name).or_default().push_back(section.index);
    }
    sections
}

fn pieces<'a>(rows: &[Row<'a>], before: &Image<'a>, edits: &'a SymbolEdits) -> BTreeMap<u64, Piece<'a>> {
    let (mut files, mut is_code) = (BTreeMap::new(), false);
    for (entry, range) in rows.iter().filter_map(|row| row.entry.as_ref()) {
        match *entry {
            Entry::Section(name) => is_code = before.section_named(name).is_some_and(Section::is_code),
            Entry::Input { file, .. } if is_code && !range.is_empty() => {
                files.insert(range.start, file);
            }
            _ => {}
        }
    }
    let moved = edits.changed.iter().filter_map(|(&index, new)| {
        let symbol = Some(before.symbols.get(index)).filter(|symbol| symbol.is_function())?;
        Some((new.as_ref()?, before.symbols.name(&symbol), index))
    });
    let added = edits.added.iter().filter(|new| new.kind == STT_FUNC);
    let mut symbols: Vec<_> = moved.chain(added.map(|new| (&new.range, &*new.name, new.parent))).collect();
    symbols.sort_by_key(|&(range, name, _)| (range.start, name));

    let mut pieces = BTreeMap::new();
    for (range, name, origin) in symbols {
        let origin = Some(before.symbols.get(origin)).filter(|symbol| symbol.is_function());
        let file = origin.and_then(|symbol| files.range(..=symbol.address).next_back());
        let piece = Piece { end: range.end, names: Vec::new(), file: file.map_or(OURS, |(_, file)| file) };
        pieces.entry(range.start).or_insert(piece).names.push(name);
    }
    pieces
}

/// Where moved functions were, and where new code is.
fn outdated(pieces: &BTreeMap<u64, Piece>, before: &Image, edits: &SymbolEdits) -> Vec<Range<u64>> {
    let moved = edits.changed.keys().map(|&index| before.symbols.get(index));
    let mut ranges: Vec<_> = (moved.map(|symbol| symbol.address..symbol.address + symbol.size.max(1)))
        .chain(pieces.iter().map(|(&start, piece)| start..piece.end))
        .collect();
    ranges.sort_by_key(|range| range.start);
    ranges.dedup_by(|next, merged| {
        let touches = next.start <= merged.end;
        merged.end = merged.end.max(if touches { next.end } else { 0 });
        touches
    });
    ranges
}
