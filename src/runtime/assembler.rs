//! Assembles position-independent code with loops from portable operations.

use crate::arch::micro::{Micro, Relation};
use crate::arch::{Arch, Bytes, Register, Site, Transfer};

#[derive(Clone, Copy)]
pub struct Label(usize);

enum Line {
    Code(Bytes),
    Jump { transfer: Transfer, to: Label, size: usize },
}

pub struct Assembler<'a> {
    arch: &'a dyn Arch,
    lines: Vec<Line>,
    /// The line that each label stands before.
    labels: Vec<usize>,
}

impl<'a> Assembler<'a> {
    pub fn new(arch: &'a dyn Arch) -> Self {
        Assembler { arch, lines: Vec::new(), labels: Vec::new() }
    }

    pub fn emit(&mut self, micros: impl IntoIterator<Item = Micro>) {
        let assemble =
            |micro| Line::Code(self.arch.assemble(micro, 0, 0).expect("only addresses can be out of reach"));
        self.lines.extend(micros.into_iter().map(assemble));
    }

    /// A label here, unless [`Self::bind`] places it later.
    pub fn label(&mut self) -> Label {
        self.labels.push(self.lines.len());
        Label(self.labels.len() - 1)
    }

    pub fn bind(&mut self, label: Label) {
        self.labels[label.0] = self.lines.len();
    }

    pub fn jump(&mut self, to: Label) {
        self.lines.push(Line::Jump { transfer: Transfer::Jump, to, size: 0 });
    }

    pub fn jump_if(&mut self, left: Register, relation: Relation, right: Register, to: Label) {
        let (code, condition) = self.arch.compare(left, relation, right);
        self.lines
            .extend([Line::Code(code), Line::Jump { transfer: Transfer::Branch(condition), to, size: 0 }]);
    }

    pub fn finish(mut self) -> Vec<u8> {
        loop {
            let mut offsets = vec![0];
            self.lines.iter().for_each(|line| offsets.push(offsets[offsets.len() - 1] + line.len()));
            let mut code = Vec::new();
            for (line, &address) in self.lines.iter_mut().zip(&offsets) {
                match line {
                    Line::Code(bytes) => code.extend_from_slice(bytes),
                    Line::Jump { transfer, to, size } => {
                        let site = Site { min_size: *size, ..Site::at(address) };
                        let bytes = self
                            .arch
                            .encode(*transfer, site, offsets[self.labels[to.0]])
                            .expect("the runtime is short");
                        *size = bytes.len();
                        code.extend(bytes);
                    }
                }
            }
            if offsets.last() == Some(&(code.len() as u64)) {
                return code;
            }
        }
    }
}

impl Line {
    fn len(&self) -> u64 {
        match self {
            Line::Code(bytes) => bytes.len() as u64,
            Line::Jump { size, .. } => *size as u64,
        }
    }
}
