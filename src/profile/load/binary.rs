//! The binary that a profile was taken on. If hotlink rewrote it, it is shown as it was before.

use std::io::Read;
use std::path::Path;

use memmap2::Mmap;
use object::{LittleEndian as LE, elf};
use rayon::prelude::*;

use super::bat::Translation;
use super::copies::{self, ElfFile};
use super::retrace::retrace;
use crate::arch::{self, Arch, Insn};
use crate::base::{map_file, stamp};
use crate::elf::{CODE_SECTION, Image, Section, SymbolTable};
use crate::profile::fault::fault;
use crate::profile::format::bat::{self, Note};
use crate::profile::format::origins::{self, Origins};
use crate::profile::model::names::Names;
use crate::profile::model::sketch::Sketch;
use crate::profile::model::trace::Trace;
use crate::profile::model::{Function, Profile};
use crate::program::{DebugFile, RecoveredSymbols};
use crate::unwind::Frames;
use crate::{Error, Result};

/// Sections that only a rewrite adds.
const MARKS_OF_A_REWRITE: [&str; 4] = [stamp::SECTION, CODE_SECTION, bat::SECTION, ".note.bolt_info"];

/// What a [`Binary`] borrows.
pub struct BinaryFile {
    /// Whole or stripped.
    pub(super) code: ElfFile,
    /// One that has what `strip` took from it.
    debug: Option<ElfFile>,
    /// Those of `code`.
    bytes: Mmap,
    /// For a stripped file.
    symbols: RecoveredSymbols,
    origins: Option<Origins>,
}

pub struct Binary<'a> {
    pub path: &'a Path,
    /// As it ran.
    pub image: Image<'a>,
    pub arch: Box<dyn Arch>,
    /// With a table of origins, those of the rewrite's input.
    pub names: Names<'a>,
    /// Empty unless it was rewritten and has only BOLT's note.
    pub translation: Translation,
    origins: Option<&'a Origins>,
}

impl BinaryFile {
    /// `path` may be either part of a split binary. The other one is also looked for beside the files in `near`.
    pub fn open(path: &Path, near: &[&Path]) -> Result<BinaryFile> {
        BinaryFile::complete(ElfFile::open(path)?, near)
    }

    pub(super) fn complete(first: ElfFile, near: &[&Path]) -> Result<BinaryFile> {
        let (path, id) = (first.path.clone(), first.build_id().map(Vec::from));
        let near = [&[&*path], near].concat();
        let others = || id.iter().flat_map(|id| copies::with_build_id(id, &near));
        let (code, debug) = if first.lacks_code() {
            let cause = "it holds only debug information, and no file with its build ID and its code was found; \
                         put the stripped file beside it, under the same name without .debug";
            (others().find(|file| !file.lacks_code()).ok_or_else(|| fault(&path, cause))?, Some(first))
        } else {
            (first, None)
        };
        let bytes = map_file(&code.path).map_err(Error::io(&code.path))?;
        let (mut image, arch) = parse(&bytes, &code.path)?;

        let detail = |file: &ElfFile| [origins::SECTION, ".symtab"].map(|name| file.section(name).is_some());
        let is_whole = detail(&code) == [is_rewritten(&code), true];
        let search =
            || others().chain(near.iter().find_map(|path| DebugFile::find(&image, Some(path))).map(ElfFile));
        let debug = debug.into_iter().chain((!is_whole).then(search).into_iter().flatten());
        let debug = debug.filter(|file| detail(file) > detail(&code)).max_by_key(detail);

        let table = debug.iter().chain([&code]).find_map(|file| file.section(origins::SECTION));
        let decode =
            |table: Section| Origins::decode(&uncompressed(&table), |address| image.bytes_from(address));
        let origins = table.map(decode).transpose().map_err(|cause| fault(&path, cause))?;
        let mut symbols = RecoveredSymbols::default();
        let was_stripped = origins.as_ref().is_some_and(|origins| origins.was_stripped);
        if was_stripped || image.symbols.is_empty() {
            image.symbols = SymbolTable::default();
            let frames = Frames::parse(&image, arch.facts()).map_err(|error| fault(&path, error))?;
            symbols =
                RecoveredSymbols::new(&image, &*arch, &frames, debug.as_deref().filter(|_| !was_stripped));
        }
        Ok(BinaryFile { code, debug, bytes, symbols, origins })
    }

    fn section(&self, name: &str) -> Option<Section<'_>> {
        self.debug.iter().chain([&self.code]).find_map(|file| file.section(name))
    }

    pub fn path(&self) -> &Path {
        &self.code.path
    }

    pub fn has_symbols(&self) -> bool {
        self.section(".symtab").is_some()
    }

    pub fn is_rewritten(&self) -> bool {
        is_rewritten(&self.code)
    }

    pub fn parse(&self) -> Result<Binary<'_>> {
        let path = &self.code.path;
        let (image, arch) = parse(&self.bytes, path)?;
        let image = self.symbols.lend_to(image);
        let names = if self.is_rewritten() { Names::of_rewritten(&image) } else { Names::of(&image) };
        let (names, translation) = match &self.origins {
            Some(origins) => {
                let moved = origins.routines.iter().map(|routine| (routine.range(), &*routine.name));
                let is_kept =
                    |address| origins.span_at(address).is_none() && origins.code_from(address).is_none();
                (names.before_rewrite(moved, is_kept), Translation::default())
            }
            None if self.is_rewritten() => (names, self.translation().map_err(|cause| fault(path, cause))?),
            None => (names, Translation::default()),
        };
        if names.routines.is_empty() {
            return Err(fault(
                path,
                "it has neither symbols nor unwind tables, so its functions cannot be found",
            ));
        }
        Ok(Binary { path, image, arch, names, translation, origins: self.origins.as_ref() })
    }

    fn translation(&self) -> Result<Translation, String> {
        if !self.has_symbols() {
            let id = self.code.build_id().map_or("none".into(), copies::hex);
            return Err(format!(
                "it is optimized and stripped, and no debug file has its build ID ({id}); if it was linked with the \
                 `bat` option, put its NAME.debug beside the recording or name that with profiled-binary; if not, \
                 link it again with `bat`, and record that"
            ));
        }
        let note = self.section(bat::SECTION).ok_or(
            "it was optimized without the `bat` option, so its addresses cannot be traced back; \
                 link it again with `bat`, and record that",
        )?;
        Ok(Translation::new(Note::decode(note.bytes).ok_or("its BAT note is damaged")?))
    }
}

fn parse<'a>(bytes: &'a [u8], path: &Path) -> Result<(Image<'a>, Box<dyn Arch>)> {
    let image = Image::parse(bytes).map_err(|error| fault(path, error))?;
    let arch = arch::for_image(&image).map_err(|error| fault(path, error))?;
    Ok((image, arch))
}

fn is_rewritten(file: &ElfFile) -> bool {
    MARKS_OF_A_REWRITE.iter().any(|name| file.section(name).is_some())
}

/// `objcopy --compress-debug-sections` may have compressed it again. What is damaged comes out short.
fn uncompressed(section: &Section) -> Vec<u8> {
    let mut bytes = Vec::new();
    let _ = match object::pod::from_bytes::<elf::CompressionHeader64<LE>>(section.bytes) {
        Ok((header, stream)) if section.has(elf::SHF_COMPRESSED) => match header.ch_type.get(LE) {
            elf::ELFCOMPRESS_ZSTD => zstd::stream::copy_decode(stream, &mut bytes),
            _ => flate2::bufread::ZlibDecoder::new(stream).read_to_end(&mut bytes).map(drop),
        },
        _ => return section.bytes.into(),
    };
    bytes
}

impl Binary<'_> {
    /// A trace of this binary, by the addresses that [`Binary::names`] has.
    pub fn retrace(&self, trace: Trace) -> Trace {
        match self.origins {
            Some(origins) => retrace(&trace, origins, &self.image, &*self.arch),
            None => trace,
        }
    }

    /// At least to the end of the routine.
    pub fn code_from(&self, address: u64) -> &[u8] {
        let restored = self.origins.and_then(|origins| origins.code_from(address));
        restored.unwrap_or_else(|| self.image.bytes_from(address))
    }

    pub fn sketch(&self, routine: usize, hidden_starts: impl IntoIterator<Item = u64>) -> Sketch {
        let range = &self.names.routines[routine].range;
        let code = &self.code_from(range.start)[..(range.end - range.start) as usize];
        Sketch::new(&*self.arch, code, range.start, hidden_starts)
    }

    /// The routine that a direct transfer goes to.
    pub fn callee_of(&self, insn: &Insn) -> Option<usize> {
        // Code that stayed has been patched to call the new addresses.
        let patched = self.origins.filter(|origins| origins.code_from(insn.address).is_none());
        self.names.routine_at(patched.map_or(insn.target, |origins| origins.landing_at(insn.target)))
    }

    /// Gives block hashes to the functions that lack them, which lets the profile outlive this binary.
    pub fn add_shapes(&self, mut profile: Profile) -> Profile {
        let shape_of = |(number, function): (usize, &Function)| {
            let address = self.names.find(&function.name).filter(|_| function.shape.is_none())?;
            let routine = self
                .names
                .routine_at(address)
                .filter(|&at| self.names.routines[at].range.start == address)?;
            let jumps = profile.branches_from(number as u32).iter().filter(|branch| branch.is_local());
            Some(match self.translation.part_in(&self.names.routines[routine].range) {
                Some(part) => part.shape().clone(),
                None => self.sketch(routine, jumps.map(|jump| address + u64::from(jump.to.offset))).shape,
            })
        };
        let shapes: Vec<_> = profile.functions.par_iter().enumerate().map(shape_of).collect();
        for (function, shape) in profile.functions.iter_mut().zip(shapes) {
            function.shape = function.shape.take().or(shape);
        }
        Profile::sum(vec![profile])
    }
}
