//! Debug sections as plain bytes, however the file compresses them.

use std::borrow::Cow;
use std::io::{Read, Write};

use object::LittleEndian as LE;
use object::elf::{self, CompressionHeader64};
use rayon::prelude::*;

use super::fault::{Fault, Result};
use crate::elf::{NewSection, Section};

/// What GNU tools put before the size in a `.zdebug` section.
const GNU_MAGIC: &[u8] = b"ZLIB";

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Compression {
    #[default]
    None,
    Zlib,
    Zstd,
    Gnu,
}

/// A section that the file lacks is empty.
#[derive(Default)]
pub struct DebugSection<'a> {
    pub bytes: Cow<'a, [u8]>,
    name: Vec<u8>,
    flags: elf::SectionFlags,
    alignment: u64,
    compression: Compression,
}

impl<'a> DebugSection<'a> {
    pub fn find(sections: &[Section<'a>], name: &str) -> Result<Self> {
        let has_name = |section: &&Section| {
            section.name == name.as_bytes() || section.name.strip_prefix(b".z") == Some(&name.as_bytes()[1..])
        };
        let missing = || Ok(DebugSection { name: name.into(), alignment: 1, ..DebugSection::default() });
        sections
            .iter()
            .filter(|section| !section.is_allocated())
            .find(has_name)
            .map_or_else(missing, Self::read)
    }

    pub fn read(section: &Section<'a>) -> Result<Self> {
        let Section { name, flags, mut alignment, bytes, .. } = *section;
        let fault = |cause: &dyn std::fmt::Display| {
            Fault::Other(format!("cannot decompress {}: {cause}", String::from_utf8_lossy(name)))
        };
        let (compression, size, stream) = if section.has(elf::SHF_COMPRESSED) {
            let (header, stream) = object::pod::from_bytes::<CompressionHeader64<LE>>(bytes)
                .map_err(|()| fault(&"no header"))?;
            alignment = header.ch_addralign.get(LE);
            let compression = match header.ch_type.get(LE) {
                elf::ELFCOMPRESS_ZLIB => Compression::Zlib,
                elf::ELFCOMPRESS_ZSTD => Compression::Zstd,
                _ => return Err(fault(&"unknown method")),
            };
            (compression, header.ch_size.get(LE), stream)
        } else if name.starts_with(b".zdebug") {
            let header = bytes.strip_prefix(GNU_MAGIC).and_then(<[u8]>::split_first_chunk);
            let (size, stream) = header.ok_or_else(|| fault(&"no header"))?;
            (Compression::Gnu, u64::from_be_bytes(*size), stream)
        } else {
            (Compression::None, 0, bytes)
        };
        let bytes = match compression {
            Compression::None => Ok(stream.into()),
            Compression::Zstd => zstd::Decoder::with_buffer(stream).and_then(|stream| inflate(stream, size)),
            Compression::Zlib | Compression::Gnu => inflate(flate2::bufread::ZlibDecoder::new(stream), size),
        };
        let bytes = bytes.map_err(|error| fault(&error))?;
        if u32::try_from(bytes.len()).is_err() {
            return Err(Fault::Unsupported("a section of 4 GiB"));
        }
        Ok(DebugSection { bytes, name: name.into(), flags, alignment, compression })
    }

    /// Its successor, compressed in the same way and at the linkers' default level.
    pub fn with(&self, bytes: Vec<u8>) -> NewSection {
        let header = |method: elf::CompressionType| {
            [u64::from(method.0), bytes.len() as u64, self.alignment].map(u64::to_le_bytes).concat()
        };
        let (bytes, alignment) = match self.compression {
            Compression::None => (bytes, self.alignment),
            Compression::Zlib => (zlib(header(elf::ELFCOMPRESS_ZLIB), &bytes), 8),
            Compression::Gnu => (zlib([GNU_MAGIC, &(bytes.len() as u64).to_be_bytes()].concat(), &bytes), 1),
            Compression::Zstd => {
                let frames =
                    bytes.par_chunks(1 << 20).map(|chunk| zstd::bulk::compress(chunk, 0).expect(IN_MEMORY));
                (
                    rayon::iter::once(header(elf::ELFCOMPRESS_ZSTD))
                        .chain(frames)
                        .collect::<Vec<_>>()
                        .concat(),
                    8,
                )
            }
        };
        NewSection { name: self.name.clone(), kind: elf::SHT_PROGBITS, flags: self.flags, alignment, bytes }
    }
}

const IN_MEMORY: &str = "compressing into memory does not fail";

fn inflate(stream: impl Read, size: u64) -> std::io::Result<Cow<'static, [u8]>> {
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(size as usize)?;
    stream.take(size).read_to_end(&mut bytes)?;
    Ok(bytes.into())
}

fn zlib(header: Vec<u8>, bytes: &[u8]) -> Vec<u8> {
    // Level 1 of this backend uses fixed codes, and is far larger than the linkers' level 1.
    let mut encoder = flate2::write::ZlibEncoder::new(header, flate2::Compression::new(2));
    encoder.write_all(bytes).and_then(|()| encoder.finish()).expect(IN_MEMORY)
}
