//! Follows relocations from the functions that ran to their data, and on to the data that this points to.

use std::cell::{LazyCell, OnceCell};
use std::collections::VecDeque;
use std::collections::hash_map::Entry;

use foldhash::HashMap;
use object::elf::{self, Rela64};
use object::read::elf::{FileHeader, Rela, SectionHeader, Sym};
use object::{LittleEndian as LE, SectionIndex};
use rayon::prelude::*;

use super::catalog::{Catalog, Kind};
use crate::arch::{DataAccess, UnlinkedCode};
use crate::base::sorted::starting_in;
use crate::driver::link::forecast::Ran;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct DatumId {
    pub object: usize,
    pub index: usize,
}

#[derive(Clone, Copy)]
pub struct Use {
    pub access: DataAccess,
    /// Whether no code that ran names it.
    pub is_indirect: bool,
    /// That of the first function to lead to it.
    pub rank: u32,
}

struct Graph<'g> {
    catalogs: &'g [Catalog<'g>],
    globals: HashMap<&'g [u8], DatumId>,
}

/// Those of one object, by the section that they apply to.
type Relocations<'a> = HashMap<usize, &'a [Rela64<LE>]>;

/// In no order. If the file `is_relocated`, the loader writes to every variable that holds a pointer.
pub fn find(catalogs: &[Catalog], ran: &[Vec<Ran>], is_relocated: bool) -> Vec<(DatumId, Use)> {
    let mut globals = HashMap::default();
    for (object, catalog) in catalogs.iter().enumerate().rev() {
        globals.extend(catalog.globals.iter().map(|&(name, index)| (name, DatumId { object, index })));
    }
    let graph = Graph { catalogs, globals };
    let named: Vec<_> =
        ran.par_iter().enumerate().flat_map_iter(|(object, ran)| graph.named_by(object, ran)).collect();
    let mut uses = HashMap::<DatumId, Use>::default();
    for (id, new) in named {
        let known = uses.entry(id).or_insert(new);
        (known.access, known.rank) = (known.access.max(new.access), known.rank.min(new.rank));
    }
    graph.follow_pointers(&mut uses, is_relocated);
    uses.into_iter().collect()
}

impl<'g> Graph<'g> {
    fn kind(&self, id: DatumId) -> Kind {
        self.catalogs[id.object].data[id.index].kind
    }

    fn relocations(&self, object: usize) -> Relocations<'g> {
        let input = self.catalogs[object].object;
        let table = |header: &'g elf::SectionHeader64<LE>| {
            Some((header.sh_info(LE) as usize, header.rela(LE, input.bytes).ok()??.0))
        };
        input.sections.iter().filter_map(table).collect()
    }

    fn target(&self, object: usize, relocation: &Rela64<LE>) -> Option<DatumId> {
        let (catalog, index) = (&self.catalogs[object], relocation.symbol(LE, false)?);
        match catalog.object.symbols.symbol(index).ok()? {
            symbol if symbol.is_local() => Some(DatumId { object, index: catalog.datum_of(index)? }),
            symbol if symbol.st_type() == elf::STT_FUNC => None,
            symbol => self.globals.get(catalog.object.name(symbol)).copied(),
        }
    }

    fn named_by(&self, object: usize, ran: &[Ran]) -> Vec<(DatumId, Use)> {
        let (catalog, mut found) = (&self.catalogs[object], Vec::new());
        let (input, relocations) = (catalog.object, LazyCell::new(|| self.relocations(object)));
        let mut by_site = HashMap::<usize, Vec<&Rela64<LE>>>::default();
        for &Ran { symbol, rank } in ran {
            let Some(SectionIndex(section)) = catalog.section_of(symbol) else { continue };
            let symbol = &input.symbols.symbols()[symbol.0];
            let extent = symbol.st_value(LE)..symbol.st_value(LE).saturating_add(symbol.st_size(LE));
            let sorted = by_site.entry(section).or_insert_with(|| {
                let mut all = Vec::from_iter(relocations.get(&section).copied().unwrap_or_default());
                all.sort_by_key(|relocation| relocation.r_offset(LE));
                all
            });
            let code = LazyCell::new(|| {
                let bytes =
                    input.sections.section(SectionIndex(section)).and_then(|it| it.data(LE, input.bytes));
                let bytes = bytes.unwrap_or_default().get(extent.start as usize..extent.end as usize);
                UnlinkedCode::new(input.header.e_machine(LE), bytes.unwrap_or_default())
            });
            for relocation in starting_in(sorted, &extent, |relocation| relocation.r_offset(LE)) {
                let Some(id) = self.target(object, relocation) else { continue };
                let access = match self.kind(id).is_writable() {
                    true => code.access(relocation.r_offset(LE) - extent.start, relocation.r_type(LE, false)),
                    false => None,
                };
                found
                    .push((id, Use { access: access.unwrap_or(DataAccess::Read), is_indirect: false, rank }));
            }
        }
        found
    }

    fn follow_pointers(&self, uses: &mut HashMap<DatumId, Use>, is_relocated: bool) {
        let relocations = vec![OnceCell::new(); self.catalogs.len()];
        let pointers_in = |id: DatumId| {
            let all = relocations[id.object].get_or_init(|| self.relocations(id.object));
            all.get(&self.catalogs[id.object].data[id.index].section.0).copied().unwrap_or_default()
        };
        let mut pending: Vec<_> = uses.iter().map(|(&id, using)| (using.rank, id)).collect();
        pending.sort_unstable();
        let mut pending = VecDeque::from(pending);
        while let Some((rank, id)) = pending.pop_front() {
            for target in pointers_in(id).iter().filter_map(|pointer| self.target(id.object, pointer)) {
                if let Entry::Vacant(entry) = uses.entry(target) {
                    let access =
                        if self.kind(target).is_writable() { DataAccess::Unknown } else { DataAccess::Read };
                    entry.insert(Use { access, is_indirect: true, rank });
                    pending.push_front((rank, target));
                }
            }
        }

        for (object, catalog) in self.catalogs.iter().enumerate().filter(|_| is_relocated) {
            for id in (0..catalog.data.len()).map(|index| DatumId { object, index }) {
                if self.kind(id).is_writable()
                    && catalog.data[id.index].key.is_some()
                    && !pointers_in(id).is_empty()
                {
                    let by_loader = Use { access: DataAccess::Written, is_indirect: true, rank: u32::MAX };
                    uses.entry(id).or_insert(by_loader).access = DataAccess::Written;
                }
            }
        }
    }
}
