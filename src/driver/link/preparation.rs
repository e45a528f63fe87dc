//! What the host is asked for because of the profile. The rewrite cannot do these things afterwards.

use std::ffi::OsString;

use anyhow::Result;

use super::forecast::Forecast;
use super::host::Host;
use super::inputs::Inputs;
use super::line::LinkLine;
use super::scratch::Scratch;
use super::{data, packing, room};
use crate::Options;
use crate::base::options::DataOrder;

#[derive(Default)]
pub struct Preparation {
    /// The arguments that add the room and order the data.
    pub placement: Vec<OsString>,
    /// Those that pack relocations. They hold only for an image that [`packing::needs_new_glibc`].
    pub packing: Vec<OsString>,
    pub data_order: Option<DataOrder>,
}

impl Preparation {
    pub fn new(host: &Host, line: &LinkLine, options: &Options, scratch: &Scratch) -> Result<Self> {
        let (mut hot_size, mut packing, mut order) = (None, Vec::new(), None);
        if !options.profile.is_empty() {
            let inputs = Inputs::find(line);
            crate::on_own_threads(options, || {
                let inputs = inputs.contents();
                let Some(forecast) = Forecast::new(options, &inputs.objects) else { return Ok(()) };
                hot_size = Some(forecast.hot_size);
                if options.pack_relocations {
                    packing = packing::arguments(host, line, &inputs, &forecast);
                }
                if options.reorder_data {
                    order = data::Order::new(host, line, &inputs, &forecast);
                }
                Ok(())
            })?;
        }
        let mut placement = room::arguments(host.flavor, line, options, hot_size, scratch)?;
        if let Some(order) = &order {
            placement.extend(order.request.arguments(scratch)?);
        }
        Ok(Preparation { placement, packing, data_order: order.map(|order| order.outcome) })
    }
}
