//! Has the host put the data that executed code refers to side by side, so that a run touches fewer pages.
//!
//! | File | Job |
//! |---|---|
//! | `catalog` | The data sections of one object, and which of them may move |
//! | `uses` | Which of them the code that ran refers to, when, and how |
//! | `request` | Tells the host |

mod catalog;
mod request;
mod uses;

use foldhash::HashSet;
use object::read::elf::FileHeader;
use object::{LittleEndian as LE, elf};
use rayon::prelude::*;

use self::catalog::{Catalog, Datum, Key, Kind};
use self::request::{Dialect, Request};
use self::uses::{DatumId, Use};
use super::forecast::Forecast;
use super::host::Host;
use super::inputs::Contents;
use super::line::LinkLine;
use crate::base::options::DataOrder;

const PAGE: u64 = 4 << 10;

/// Linux maps this much around a fault. A run may touch little of a larger table, so those do not part the small ones.
const LARGE: u64 = 64 << 10;

pub struct Order {
    pub request: Request,
    pub outcome: DataOrder,
}

impl Order {
    pub fn new(host: &Host, line: &LinkLine, inputs: &Contents, forecast: &Forecast) -> Option<Order> {
        // An unseen object could have a namesake that must stay where it is.
        if line.has_script || line.orders_sections || !inputs.is_complete {
            return None;
        }
        let dialect = Dialect::of(host)?;
        let catalogs: Vec<_> =
            inputs.objects.par_iter().map(|object| Catalog::new(object, dialect.takes_symbols())).collect();
        let datum = |id: DatumId| &catalogs[id.object].data[id.index];
        let mut used = uses::find(&catalogs, &forecast.ran, line.is_position_independent);
        let shared = used.iter().map(|&(id, _)| datum(id)).filter(|datum| datum.is_shared);
        let shared_bytes = shared.map(|datum| datum.size).fold(0, u64::saturating_add);

        let movable = movable(&catalogs, used.iter().map(|&(id, _)| datum(id)));
        used.sort_by_key(|&(id, Use { access, is_indirect, rank })| {
            (datum(id).kind, access, datum(id).size >= LARGE, is_indirect, rank, id)
        });
        let mut can_say = dialect.filter(inputs.objects.iter().map(|object| object.sections.len()).sum());
        used.retain(|&(id, _)| {
            datum(id).key.is_some_and(|key| movable.contains(&key) && can_say(datum(id).kind, key))
        });
        let request =
            dialect.request(used.iter().filter_map(|&(id, _)| Some((datum(id).kind, datum(id).key?))));
        let [pages_before, pages_after] = pages(&catalogs, forecast, &used);
        Some(Order {
            request,
            outcome: DataOrder { objects: used.len(), pages_before, pages_after, shared_bytes },
        })
    }
}

/// Those keys of `wanted` that name nothing which must stay.
fn movable<'c>(catalogs: &'c [Catalog], wanted: impl Iterator<Item = &'c Datum<'c>>) -> HashSet<Key<'c>> {
    let marked: HashSet<Kind> = catalogs.iter().flat_map(|catalog| &catalog.marked).copied().collect();
    // There, linkers shorten the code that names variables near `gp`, and the profile would no longer fit that code.
    let is_riscv = catalogs.first().is_some_and(|first| first.object.header.e_machine(LE) == elf::EM_RISCV);
    let stays = |datum: &&Datum| marked.contains(&datum.kind) || (is_riscv && datum.kind.is_writable());
    let keys: HashSet<Key> = wanted.filter_map(|datum| datum.key).collect();
    let staying = catalogs.par_iter().flat_map_iter(|catalog| {
        catalog.fixed.iter().copied().chain(catalog.data.iter().filter(stays).filter_map(|datum| datum.key))
    });
    &keys - &staying.filter(|key| keys.contains(key)).collect()
}

/// How many pages hold the data that code names itself: in the order of the inputs, and in the new one.
fn pages(catalogs: &[Catalog], forecast: &Forecast, order: &[(DatumId, Use)]) -> [u64; 2] {
    let named: HashSet<_> = order.iter().filter(|(_, using)| !using.is_indirect).map(|&(id, _)| id).collect();
    let holders: HashSet<_> = order.iter().map(|(id, _)| id.object).collect();
    let is_linked = |&object: &usize| {
        !catalogs[object].object.is_member || !forecast.ran[object].is_empty() || holders.contains(&object)
    };
    let plain = (0..catalogs.len())
        .filter(is_linked)
        .flat_map(|object| (0..catalogs[object].data.len()).map(move |index| DatumId { object, index }));
    let count = |ids: &mut dyn Iterator<Item = DatumId>| {
        // By kind: its size so far, and the first page that has not been counted.
        let (mut sections, mut total) = ([(0u64, 0); Kind::ALL.len()], 0);
        for id in ids {
            let datum = &catalogs[id.object].data[id.index];
            let (end, uncounted) = &mut sections[datum.kind as usize];
            let start = end.next_multiple_of(datum.alignment);
            *end = start + datum.size;
            if named.contains(&id) {
                total +=
                    end.div_ceil(PAGE) - (start / PAGE).max(std::mem::replace(uncounted, end.div_ceil(PAGE)));
            }
        }
        total
    };
    [count(&mut { plain }), count(&mut order.iter().map(|&(id, _)| id))]
}
