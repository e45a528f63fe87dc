//! What a file's entries say, read with `gimli` and put in terms that do not depend on any offset.

use std::collections::{BTreeMap, HashMap};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::mem::discriminant;
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result};
use gimli::constants::*;
use gimli::{
    AttributeValue, Dwarf, DwarfPackage, EndianSlice, LittleEndian, Operation, SectionId, UnitOffset,
};
use object::{Object, ObjectSection, SectionKind};

use crate::build::llvm;
use crate::support::Run;

type Slice = EndianSlice<'static, LittleEndian>;
type Unit<'u> = gimli::UnitRef<'u, Slice>;
type Entry = gimli::DebuggingInformationEntry<Slice>;

#[derive(Default)]
pub struct Cover {
    /// From each address on, the sum of the hashes of all that covers it.
    steps: BTreeMap<u64, u64>,
    /// How often each description of an entry occurs. Roots and call sites are left out.
    pub entries: HashMap<String, usize>,
    /// Each entry's tag and name, by its offset in the section that is being read.
    labels: HashMap<usize, String>,
    /// The sections that hold variables.
    data: Vec<Range<u64>>,
}

fn load(path: &Path) -> Result<object::File<'static>> {
    let bytes = llvm("objcopy").arg("--decompress-debug-sections").arg(path).arg("-").finish()?.stdout;
    Ok(object::File::parse(&*bytes.leak())?)
}

fn section(file: &object::File<'static>, name: Option<&str>) -> Result<Slice> {
    let section = file.sections().filter(|section| section.name().ok() == name).last();
    Ok(Slice::new(section.map_or(Ok(&[][..]), |section| section.data())?, LittleEndian))
}

fn units(dwarf: &Dwarf<Slice>) -> Result<Vec<gimli::Unit<Slice>>> {
    dwarf.units().map(|header| Ok(dwarf.unit(header?)?)).collect()
}

impl Cover {
    pub fn of(path: &Path) -> Result<Cover> {
        let file = load(path)?;
        let dwarf = Dwarf::load(|id: SectionId| section(&file, Some(id.name())))?;
        let package = Some(path.with_extension("dwp")).filter(|path| path.exists()).map(|path| {
            let file = load(&path)?;
            DwarfPackage::load(|id: SectionId| section(&file, id.dwo_name()), section(&file, None)?)
        });
        let is_data =
            |section: &object::Section| section.kind() != SectionKind::Text && section.address() != 0;
        let data = file
            .sections()
            .filter(is_data)
            .map(|data| data.address()..data.address() + data.size())
            .collect();
        let (package, mut cover, all) =
            (package.transpose()?, Cover { data, ..Cover::default() }, units(&dwarf)?);
        cover.add_units(&dwarf, &all)?;
        for unit in &all {
            let Some((id, name)) = unit.dwo_id.zip(unit.dwo_name()?) else { continue };
            let split = if let Some(package) = &package {
                package.find_cu(id, &dwarf)?.context("a unit is not in the package")?
            } else {
                let file = load(&path.with_file_name(dwarf.attr_string(unit, name)?.to_string()?))?;
                let mut split = Dwarf::load(|id: SectionId| section(&file, id.dwo_name()))?;
                split.make_dwo(&dwarf);
                split
            };
            let mut split_units = units(&split)?;
            split_units.iter_mut().for_each(|split_unit| split_unit.copy_relocated_attributes(unit));
            cover.add_units(&split, &split_units)?;
        }
        let mut sum = 0u64;
        for step in cover.steps.values_mut() {
            sum = sum.wrapping_add(*step);
            *step = sum;
        }
        Ok(cover)
    }

    pub fn at(&self, address: u64) -> u64 {
        self.steps.range(..=address).next_back().map_or(0, |(_, sum)| *sum)
    }

    fn add_units(&mut self, dwarf: &Dwarf<Slice>, units: &[gimli::Unit<Slice>]) -> Result<()> {
        self.labels.clear();
        for unit in units {
            let mut entries = unit.entries();
            while let Some(entry) = entries.next_dfs()? {
                let name =
                    entry.attr_value(DW_AT_name).map(|name| dwarf.attr_string(unit, name)).transpose()?;
                let line = entry.attr_value(DW_AT_decl_line).and_then(|line| line.udata_value());
                let label = format!("{} {:?} {line:?}", entry.tag(), name.map(|name| name.to_string_lossy()));
                self.labels.insert(unit.header.offset().0 + entry.offset().0, label);
            }
        }
        for unit in units {
            let mut entries = unit.entries();
            while let Some(entry) = entries.next_dfs()? {
                self.add_entry(unit.unit_ref(dwarf), entry)?;
            }
        }
        Ok(())
    }

    fn label(&self, offset: usize) -> Result<String> {
        self.labels.get(&offset).cloned().with_context(|| format!("no entry is at {offset:#x}"))
    }

    fn local_label(&self, unit: Unit, offset: UnitOffset) -> Result<String> {
        if offset.0 == 0 { Ok(String::new()) } else { self.label(unit.header.offset().0 + offset.0) }
    }

    fn add_entry(&mut self, unit: Unit, entry: &Entry) -> Result<()> {
        let mut text = self.local_label(unit, entry.offset())?;
        for attribute in entry.attrs().iter().filter(|_| entry.depth() > 0) {
            let value = match attribute.value() {
                _ if [DW_AT_sibling, DW_AT_high_pc, DW_AT_GNU_locviews].contains(&attribute.name()) => {
                    continue;
                }
                AttributeValue::UnitRef(offset) => self.local_label(unit, offset)?,
                AttributeValue::DebugInfoRef(offset) => self.label(offset.0)?,
                AttributeValue::Exprloc(expression) => self.expression(unit, expression.0)?,
                _ => match attribute.udata_value() {
                    Some(number)
                        if attribute.name() != DW_AT_ranges && attribute.name() != DW_AT_location =>
                    {
                        number.to_string()
                    }
                    _ => continue,
                },
            };
            text += &format!(", {} {value}", attribute.name());
        }

        let mut ranges = unit.die_ranges(entry)?;
        while let Some(range) = ranges.next()? {
            self.add(range.begin..range.end, &text);
        }
        for attribute in entry.attrs() {
            let is_return = attribute.name() == DW_AT_call_return_pc
                || (attribute.name(), entry.tag()) == (DW_AT_low_pc, DW_TAG_GNU_call_site);
            if let Some(address) = unit.attr_address(attribute.value())?.filter(|_| is_return) {
                self.add(address.saturating_sub(1)..address, &text);
            }
            if let list @ (AttributeValue::LocationListsRef(_) | AttributeValue::DebugLocListsIndex(_)) =
                attribute.value()
            {
                let mut locations = unit.attr_locations(list)?.context("a list")?;
                while let Some(location) = locations.next()? {
                    let expression = self.expression(unit, location.data.0)?;
                    self.add(location.range.begin..location.range.end, (&text, expression));
                }
            }
        }
        if entry.depth() > 0 && !text.contains("call_site") {
            *self.entries.entry(text).or_default() += 1;
        }
        Ok(())
    }

    fn expression(&self, unit: Unit, mut rest: Slice) -> Result<String> {
        // Two links may place a section differently, and a function's address changes.
        let data =
            |address| self.data.iter().find(|data| data.contains(&address)).map(|data| address - data.start);
        let mut text = String::new();
        while !rest.is_empty() {
            let operation = Operation::parse(&mut rest, unit.encoding())?;
            let kind = discriminant(&operation);
            text += &match operation {
                Operation::Address { address } => format!("{:x?}", data(address)),
                Operation::AddressIndex { index } => format!("{:x?}", data(unit.address(index)?)),
                Operation::ConstantIndex { index } => unit.address(index)?.to_string(),
                Operation::UnsignedConstant { value } => value.to_string(),
                Operation::Bra { .. } | Operation::Skip { .. } => format!("{kind:?}"),
                Operation::EntryValue { expression } => {
                    format!("entry({})", self.expression(unit, expression)?)
                }
                Operation::ImplicitPointer { value, .. } | Operation::VariableValue { offset: value } => {
                    self.label(value.0)?
                }
                Operation::RegisterOffset { register, offset, base_type } => {
                    format!("{register:?}{offset:+} {}", self.local_label(unit, base_type)?)
                }
                Operation::Deref { base_type, .. }
                | Operation::TypedLiteral { base_type, .. }
                | Operation::Convert { base_type }
                | Operation::Reinterpret { base_type }
                | Operation::ParameterRef { offset: base_type } => {
                    format!("{kind:?} {}", self.local_label(unit, base_type)?)
                }
                other => format!("{other:?}"),
            };
            text.push(';');
        }
        Ok(text)
    }

    fn add(&mut self, range: Range<u64>, fact: impl Hash) {
        let mut hasher = DefaultHasher::new();
        fact.hash(&mut hasher);
        let is_discarded = range.start <= 1;
        for (address, step) in [(range.start, hasher.finish()), (range.end, hasher.finish().wrapping_neg())] {
            let sum = self.steps.entry(address).or_default();
            *sum = sum.wrapping_add(if is_discarded { 0 } else { step });
        }
    }
}
