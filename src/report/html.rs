//! The report as one self-contained page, whose script draws it from the JSON.

use serde_json::Value;

use crate::profile::names;

pub fn render(mut report: Value) -> String {
    for list in ["moved", "left"] {
        for function in report[list].as_array_mut().into_iter().flatten() {
            let name = function["name"].as_str().unwrap_or_default();
            let demangled = names::readable(name.as_bytes());
            if demangled != name {
                function["demangled"] = demangled.into();
            }
        }
    }
    // Inside a script element only `<` can end the data, and JSON has another spelling for it.
    include_str!("page.html").replace("@REPORT@", &report.to_string().replace('<', "\\u003c"))
}
