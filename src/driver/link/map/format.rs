//! Reading and writing the rows of a link map. All three hosts list each output section, under it the input
//! sections, and under each of those its symbols.

use std::ops::Range;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Format {
    Gnu,
    /// Columns of hexadecimal numbers: address, load address, size and alignment.
    Lld,
    /// The same without the load address, and with decimal sizes.
    Mold,
}

#[derive(Clone, Copy)]
pub enum Entry<'a> {
    Section(&'a str),
    Input { file: &'a str, section: &'a str },
    Symbol(&'a str),
}

pub struct Row<'a> {
    /// One line with its ending, or two where GNU ld has wrapped it.
    pub text: &'a str,
    /// None for an assignment, a pattern, a heading or a blank line.
    pub entry: Option<(Entry<'a>, Range<u64>)>,
}

impl Format {
    pub fn of(map: &str) -> Self {
        match map.split_whitespace().take(2).collect::<Vec<_>>()[..] {
            ["VMA", "LMA"] => Format::Lld,
            ["VMA", "Size"] => Format::Mold,
            _ => Format::Gnu,
        }
    }

    /// Parts a map into what comes before its sections, the rows, and what follows them.
    pub fn parse(self, map: &str) -> (&str, Vec<Row<'_>>, &str) {
        let (start, ending) = match self {
            // Headings depend on the locale. The last of them follows the table of memory regions.
            Format::Gnu => (map.find("\n*default*"), "\nOUTPUT("),
            Format::Lld | Format::Mold => (map.find('\n'), "\n\nCross Reference Table"),
        };
        let (head, rest) = map.split_at(start.map_or(0, |at| at + 1));
        let (mut body, tail) = rest.split_at(rest.rfind(ending).map_or(rest.len(), |at| at + 1));
        let mut rows = Vec::new();
        while !body.is_empty() {
            let text;
            (text, body) = body.split_at(self.row_length(body));
            rows.push(Row {
                text,
                entry: if self == Format::Gnu { gnu_entry(text) } else { self.entry(text) },
            });
        }
        (head, rows, tail)
    }

    pub fn write(self, entry: Entry, range: &Range<u64>, alignment: u64) -> String {
        let (address, size) = (range.start, range.end - range.start);
        let numbers = match self {
            Format::Gnu => return write_gnu(entry, address, size),
            Format::Lld => format!("{address:16x} {address:16x} {size:8x} {alignment:5}"),
            Format::Mold => format!("{address:#18x} {size:10} {alignment:5}"),
        };
        match entry {
            Entry::Section(name) => format!("{numbers} {name}\n"),
            Entry::Input { file, section } => format!("{numbers}         {file}:({section})\n"),
            Entry::Symbol(name) => format!("{numbers}                 {name}\n"),
        }
    }

    /// GNU ld puts the numbers that follow a long name on the next line.
    fn row_length(self, rows: &str) -> usize {
        let mut lines = rows.split_inclusive('\n');
        let (first, second) = (lines.next().unwrap_or_default(), lines.next().unwrap_or_default());
        let is_wrapped = self == Format::Gnu
            && first.split_whitespace().count() == 1
            && second.split_whitespace().take(2).filter_map(gnu_number).count() == 2;
        first.len() + if is_wrapped { second.len() } else { 0 }
    }

    fn entry(self, row: &str) -> Option<(Entry<'_>, Range<u64>)> {
        let mut rest = row.trim_end();
        let address = u64::from_str_radix(next_word(&mut rest).trim_start_matches("0x"), 16).ok()?;
        if self == Format::Lld {
            next_word(&mut rest);
        }
        let size =
            u64::from_str_radix(next_word(&mut rest), if self == Format::Lld { 16 } else { 10 }).ok()?;
        next_word(&mut rest);
        let name = Some(rest.trim_start()).filter(|name| !name.contains(" = "))?;
        let entry = match rest.len() - name.len() {
            1 => Entry::Section(name),
            9 => {
                let (file, section) = name.strip_suffix(')')?.rsplit_once(":(")?;
                Entry::Input { file, section }
            }
            _ => Entry::Symbol(name),
        };
        Some((entry, address..address.saturating_add(size)))
    }
}

fn gnu_entry(row: &str) -> Option<(Entry<'_>, Range<u64>)> {
    let mut rest = row.trim_end();
    let first = next_word(&mut rest);
    if let Some(address) = gnu_number(first) {
        let is_symbol = |name: &&str| !name.contains(" = ") && !name.ends_with("relaxing)");
        let name = Some(rest.trim_start()).filter(is_symbol)?;
        return Some((Entry::Symbol(name), address..address));
    }
    let (address, size) = (gnu_number(next_word(&mut rest))?, gnu_number(next_word(&mut rest))?);
    let is_input = row.starts_with(' ');
    let entry = if is_input {
        Entry::Input { file: rest.trim_start(), section: first }
    } else {
        Entry::Section(first)
    };
    Some((entry, address..address.saturating_add(size)))
}

fn write_gnu(entry: Entry, address: u64, size: u64) -> String {
    const COLUMN: usize = 16;
    let (name, file) = match entry {
        Entry::Section(name) => (name.into(), String::new()),
        Entry::Input { file, section } => (format!(" {section}"), format!(" {file}")),
        Entry::Symbol(name) => return format!("{:COLUMN$}{address:#018x}{:COLUMN$}{name}\n", "", ""),
    };
    let name =
        if name.len() < COLUMN - 1 { format!("{name:COLUMN$}") } else { format!("{name}\n{:COLUMN$}", "") };
    format!("{name}{address:#018x} {size:#10x}{file}\n")
}

fn gnu_number(word: &str) -> Option<u64> {
    u64::from_str_radix(word.strip_prefix("0x")?, 16).ok()
}

fn next_word<'a>(rest: &mut &'a str) -> &'a str {
    let text = rest.trim_start();
    let word;
    (word, *rest) = text.split_at(text.find(char::is_whitespace).unwrap_or(text.len()));
    word
}
