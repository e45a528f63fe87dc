//! The units that came from one object file. They share their abbreviations, and may share their tables of
//! addresses and of lists, so they are updated together.

use std::ops::Range;

use gimli::constants::*;

use super::abbreviations::{self, Twins};
use super::entries::{Base, Changes, Updater};
use super::input::Input;
use super::lists::Kind;
use super::pool::{self, Addresses, Pool};
use super::sites::Sites;
use super::unit::Unit;
use super::{Fault, Job, Result, split};
use crate::layout::AddressMap;

pub struct Object<'a> {
    pub units: Vec<Unit<'a>>,
}

/// What changes in an object.
pub struct Update {
    pub changes: Changes,
    /// Its old extent in `.debug_addr`, and its new table.
    pub addresses: Option<(Range<usize>, Vec<u8>)>,
    pub split: Option<split::Update>,
}

impl<'a> Object<'a> {
    /// Returns a warning for each unit whose root is malformed.
    pub fn read_roots(&mut self, input: &Input) -> Vec<String> {
        let abbreviations = match abbreviations::parse(&input.abbrev.bytes, &self.units[0]) {
            Ok(abbreviations) => abbreviations,
            Err(fault) => return vec![input.blame(&self.units[0], &fault)],
        };
        let read =
            |unit: &mut Unit| unit.read_root(&abbreviations).err().map(|fault| input.blame(unit, &fault));
        self.units.iter_mut().filter_map(read).collect()
    }

    pub fn code_units(&self) -> impl Iterator<Item = &Unit<'a>> {
        self.units.iter().filter(|unit| unit.root(&[DW_AT_low_pc, DW_AT_ranges]).is_some())
    }

    /// After a fault in its entries the object stays as it is. After one in its `.dwo` file, that does.
    pub fn update(&self, job: &Job, index: usize, warnings: &mut Vec<String>) -> Option<Update> {
        let units: Vec<&Unit> = self.code_units().collect();
        let mut current = *units.first()?;
        let mut warn = |unit, fault| warnings.push(job.input.blame(unit, &fault));
        let (mut changes, mut pool, bases) =
            update_entries(job, &units, &mut current).map_err(|fault| warn(current, fault)).ok()?;
        let skeletons: Vec<_> =
            units.into_iter().zip(bases).filter(|(unit, _)| unit.split_id().is_some()).collect();
        let split = skeletons.first().and_then(|&(first, _)| {
            let update = split::update(job, index, &skeletons, &mut pool, &mut changes.edits);
            update.map_err(|fault| warn(first, fault)).ok()
        });
        Some(Update { changes, addresses: pool.finish(), split })
    }
}

/// The code that a unit describes.
pub fn ranges_of(input: &Input, address_tables: &[usize], unit: &Unit) -> Result<Vec<Range<u64>>> {
    let addresses = Addresses::of(unit, &input.addr.bytes, address_tables)?;
    let low = unit.root(&[DW_AT_low_pc]);
    if let Some((low, high)) = low.zip(unit.root(&[DW_AT_high_pc])) {
        return Ok(Vec::from_iter(
            Some(addresses.range(low, high)?).filter(|range| AddressMap::is_live(range.start)),
        ));
    }
    let Some(ranges) = unit.root(&[DW_AT_ranges]) else { return Ok(Vec::new()) };
    let (source, mut entries) = (input.lists_of(Kind::Ranges, unit), Vec::new());
    let base = low.map_or(Ok(0), |low| addresses.resolve(low))?;
    source.read((source.locate(ranges)?, None), base, &addresses, &mut entries)?;
    Ok(entries.into_iter().map(|entry| entry.range).filter(|range| range.start != 0).collect())
}

/// Keeps `current` at the unit that a fault would be in.
fn update_entries<'j, 'u, 'a>(
    Job { input, map, address_tables, .. }: &Job<'j>,
    units: &[&'u Unit<'a>],
    current: &mut &'u Unit<'a>,
) -> Result<(Changes, Pool<'j>, Vec<Base>)> {
    let first = units[0];
    let shares = |names: &[DwAt]| {
        let mut values = units.iter().filter_map(|unit| unit.root_value(names));
        values.next().is_none_or(|first| values.all(|value| value == first))
    };
    if !(units.iter().all(|unit| unit.encoding() == first.encoding())
        && shares(pool::BASE)
        && Kind::ALL.iter().all(|kind| shares(&[kind.base()])))
    {
        return Err(Fault::Unsupported("a table of abbreviations that unrelated units share"));
    }
    let abbreviations = abbreviations::parse(&input.abbrev.bytes, first)?;
    let twins = Twins::new(&input.abbrev.bytes, first.abbreviations().1 as usize)?;
    let owner = units.iter().find(|unit| unit.root(pool::BASE).is_some()).unwrap_or(&first);
    let mut pool = Pool::new(Addresses::of(owner, &input.addr.bytes, address_tables)?);
    let mut changes = Changes::new(twins, first.encoding(), false);

    let mut updater = Updater { map, pool: &mut pool, changes: &mut changes };
    let (mut listed, mut bases) = (Vec::new(), Vec::new());
    for &unit in units {
        *current = unit;
        let mut base = base_of(unit, updater.pool)?;
        let sources = Kind::ALL.map(|kind| input.lists_of(kind, unit));
        listed.extend(updater.update(&Sites::find(unit, &abbreviations)?, &sources, &mut base)?);
        bases.push(base);
    }
    updater.convert(listed)?;
    for (kind, table) in Kind::ALL.into_iter().zip(&changes.tables).filter(|(_, table)| !table.is_empty()) {
        for base in units.iter().filter_map(|unit| unit.root(&[kind.base()])) {
            changes.edits.set(base.field, table.index_position());
        }
    }
    Ok((changes, pool, bases))
}

fn base_of(unit: &Unit, pool: &mut Pool) -> Result<Base> {
    let Some(low) = unit.root(&[DW_AT_low_pc]) else { return Ok(Base::default()) };
    let old = pool.old.resolve(low)?;
    // With `DW_AT_high_pc` the root is a scope, whose update decides.
    let is_fixed = low.is_indexed_address() && unit.root(&[DW_AT_high_pc]).is_none();
    Ok(Base { old, new: Some(if is_fixed { pool.claim(low.value, old) } else { old }) })
}
