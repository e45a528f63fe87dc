//! The ways to compile and link a case, which it chooses with `// modes:`.

use crate::support::Host;

pub struct Mode {
    pub name: &'static str,
    pub cflags: &'static str,
    pub ldflags: &'static str,
}

const fn mode(name: &'static str, cflags: &'static str, ldflags: &'static str) -> Mode {
    Mode { name, cflags, ldflags }
}

pub const MODES: &[Mode] = &[
    mode("default", "", ""),
    mode("pie", "-fPIE", "-pie"),
    mode("no-pie", "-fno-pie", "-no-pie"),
    mode("static", "-fno-pie", "-static"),
    mode("static-pie", "-fPIE", "-static-pie"),
    // The whole case, `main` included, becomes a library that an empty program loads.
    mode("shared", "-fPIC", "-shared"),
    mode("relr", "-fPIE", "-pie -Wl,-z,pack-relative-relocs"),
    // musl-gcc names a loader even for a static link, and only GNU ld ignores that.
    mode("musl", "-fno-pie", "-static -Wl,--no-dynamic-linker"),
    mode("cet", "-fcf-protection=full", "-Wl,-z,shstk"),
    mode("sections", "-ffunction-sections -fdata-sections", "-Wl,--gc-sections"),
];

impl Mode {
    /// Whether Debian 12's tools can make a working plain link this way.
    pub fn exists_for(&self, arch: &str, host: Host) -> bool {
        match (self.name, host) {
            ("cet", _) => arch == "x86_64",
            ("static-pie", _) => arch != "riscv64",
            // mold 1.10 omits the version need that glibc asks of such files.
            ("relr", Host::Mold) => false,
            ("relr", Host::Gnu) => arch == "x86_64",
            _ => true,
        }
    }
}
