//! With the `lld` feature, links lld into the `hotlink` program. The library never depends on LLVM.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    #[cfg(feature = "lld")]
    lld::build();
}

#[cfg(feature = "lld")]
mod lld {
    use std::env;
    use std::path::Path;
    use std::process::Command;

    /// The functions that the shim stands in for, by the names of its macros.
    const WRAPPED: [(&str, &str); 2] = [
        ("CREATE_BUFFER", "_ZN4llvm16FileOutputBuffer6createENS_9StringRefEmj"),
        ("UNLINK_ASYNC", "_ZN3lld11unlinkAsyncEN4llvm9StringRefE"),
    ];

    pub fn build() {
        println!("cargo::rerun-if-changed=ffi");
        println!("cargo::rerun-if-env-changed=LLVM_CONFIG");
        println!("cargo::rustc-env=BUILT_IN_LLD_VERSION={}", llvm_config("--version"));

        let mut shim = cc::Build::new();
        shim.cpp(true).std("c++17").flag("-isystem").flag(llvm_config("--includedir"));
        shim.flag("-fno-rtti").file("ffi/lld_shim.cpp");
        for (name, symbol) in WRAPPED {
            shim.define(name, format!("\"{symbol}\"").as_str());
            link_argument(&format!("-Wl,--wrap={symbol}"));
        }
        shim.compile_intermediates().iter().for_each(|object| link_argument(&object.to_string_lossy()));
        let libraries = llvm_config("--libdir");
        link_argument(&format!("-L{libraries}"));
        link_argument(&format!("-Wl,-rpath,{libraries}"));
        for library in ["lldELF", "lldCommon", "LLVM", "z", "zstd", "stdc++", "m", "gcc_s", "gcc", "c"] {
            link_argument(&format!("-l{library}"));
        }

        let bindings = bindgen::builder().header("ffi/lld_shim.h").allowlist_function("hotlink_lld_.*");
        let path = Path::new(&env::var_os("OUT_DIR").expect("Cargo sets OUT_DIR")).join("lld_shim.rs");
        bindings
            .generate()
            .expect("the shim's header parses")
            .write_to_file(path)
            .expect("OUT_DIR is writable");
    }

    fn link_argument(argument: &str) {
        println!("cargo::rustc-link-arg-bin=hotlink={argument}");
    }

    fn llvm_config(question: &str) -> String {
        let program = env::var("LLVM_CONFIG").unwrap_or("llvm-config-22".into());
        let answer = Command::new(&program).arg(question).output().unwrap_or_else(|error| {
            panic!("cannot run {program}: {error}; install llvm-22-dev and liblld-22-dev, or set LLVM_CONFIG")
        });
        String::from_utf8_lossy(&answer.stdout).trim().into()
    }
}
