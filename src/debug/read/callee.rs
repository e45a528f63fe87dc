//! What DWARF says about a function that was inlined, in a form that any unit can take in.
//!
//! The caller may be in another unit, of another version, or in a `.dwo` file. So all that depends on the callee's
//! unit is resolved here: strings, file numbers, indexed addresses, and what entries inherit from others. Only
//! types stay where they are.

use std::ops::Range;
use std::sync::Arc;

use foldhash::HashMap;
use gimli::constants::*;
use gimli::{Register, UnitOffset};

use super::calls::{self, Call};
use super::entries::{Decoder, entry_at};
use super::input::Input;
use super::lines::{LineTable, Sequences, SourceFile};
use super::unit::{Home, Unit};
use crate::debug::bytes::Push;
use crate::debug::entry::{Attribute, EVERYWHERE, Entry, Id, Text, Value};
use crate::debug::expression::{Operation, rebuild};
use crate::debug::fault::Result;
use crate::program::{FunctionId, Program};

pub struct Callee {
    pub scope: Scope,
    pub lines: Sequences,
    /// By the numbers that those lines use.
    pub files: Arc<[SourceFile]>,
}

/// The callee itself, a function that the compiler inlined into it, or a block.
#[derive(Default)]
pub struct Scope {
    pub ranges: Vec<Range<u64>>,
    /// Absent from a block.
    pub function: Option<Function>,
    /// Where the compiler inlined it.
    pub call: Option<Position>,
    pub variables: Vec<Variable>,
    pub scopes: Vec<Scope>,
    /// The callee's tail calls. Only its outermost scope has them.
    pub calls: Vec<Call>,
}

#[derive(Default)]
pub struct Function {
    pub declaration: Declaration,
    pub parameters: Vec<Declaration>,
    /// The namespaces and classes around it, from the outermost in.
    pub context: Vec<(DwTag, Option<Text>)>,
}

#[derive(Default)]
pub struct Declaration {
    pub key: Key,
    pub attributes: Vec<Attribute<'static>>,
    pub position: Option<Position>,
}

/// Tells declarations apart: the offset of a unit in the image and that of an entry, or else an address.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Key(usize, u64);

pub struct Position {
    pub file: SourceFile,
    pub line: u64,
    pub column: u64,
}

pub struct Variable {
    pub tag: DwTag,
    pub declaration: Declaration,
    pub constant: Option<Value<'static>>,
    /// Only those that hold in a copy too.
    pub locations: Vec<(Range<u64>, Vec<u8>)>,
}

impl Callee {
    /// For a function that no unit describes.
    pub fn from_symbol(program: &Program, id: FunctionId) -> Callee {
        let key = Key(usize::MAX, program.function(id).address());
        let declaration = Declaration { key, attributes: names_from_symbol(program, id), position: None };
        let function = Some(Function { declaration, ..Function::default() });
        let scope = Scope { ranges: program.function(id).fragments.clone(), function, ..Scope::default() };
        Callee { scope, lines: Sequences::default(), files: Arc::default() }
    }
}

pub fn names_from_symbol(program: &Program, id: FunctionId) -> Vec<Attribute<'static>> {
    let name = Text::new(program.name(id));
    let is_mangled = name.bytes.starts_with(b"_Z") || name.bytes.starts_with(b"_R");
    let linkage_name = is_mangled.then(|| (DW_AT_linkage_name, Value::Text(name.clone())));
    [(DW_AT_name, Value::Text(name))].into_iter().chain(linkage_name).collect()
}

/// Describes those callees that lie in one unit. What cannot be read is left out: the unit's own update reports it.
pub fn read(program: &Program, input: &Input, unit: &Unit, ids: &[FunctionId]) -> Vec<Callee> {
    let describe = |entries: &Unit| {
        let stack_pointer = program.arch.facts().dwarf_stack_pointer;
        let (outlines, files) = Default::default();
        let mut reader = Reader { input, entries, unit, stack_pointer, outlines, files };
        Ok(ids.iter().map(|&id| reader.function_at(program.function(id).address())).collect())
    };
    let scopes: Result<Vec<Option<Scope>>> = match unit.split_id() {
        Some(_) => input.with_split(unit, |file| describe(&file.unit(unit)?)),
        None => describe(unit),
    };
    let mut scopes = scopes.unwrap_or_default().into_iter();
    let table = LineTable::of(unit, &input.sections.line.bytes).ok().flatten();
    let lines = table.and_then(|table| table.sequences().ok()).unwrap_or_default();
    let files = files_of(input, unit);
    let callee = |&id| {
        let Callee { scope: plain, .. } = Callee::from_symbol(program, id);
        let lines = lines.excerpt(&plain.ranges);
        // Its entry may cover less than the function, but all of a copy must lie in one scope.
        let described = scopes.next().flatten().map(|scope| Scope { ranges: plain.ranges.clone(), ..scope });
        Callee { scope: described.unwrap_or(plain), lines, files: files.clone() }
    };
    ids.iter().map(callee).collect()
}

fn files_of(input: &Input, unit: &Unit) -> Arc<[SourceFile]> {
    let table = LineTable::of(unit, &input.sections.line.bytes).ok().flatten();
    table.and_then(|table| table.lists(unit).ok()).map(|[_, files]| files.items.into()).unwrap_or_default()
}

/// What one pass over a unit finds.
#[derive(Default)]
struct Outline {
    /// The start of each range of a function, and the offset of its entry.
    functions: HashMap<u64, usize>,
    /// The extent of each namespace and class with its children. An inner one comes before the outer.
    containers: Vec<Range<usize>>,
}

impl Outline {
    fn of(unit: &Unit) -> Result<Outline> {
        let (mut outline, mut decoder, mut open) =
            (Outline::default(), Decoder::at(unit, unit.first_entry)?, Vec::new());
        while !decoder.cursor.is_at_end() {
            let offset = decoder.cursor.offset();
            let Some(abbreviation) = decoder.cursor.abbreviation()? else {
                outline.containers.extend(open.pop().flatten().map(|start| start..offset));
                continue;
            };
            if abbreviation.is_function() {
                for range in decoder.entry(offset, abbreviation)?.ranges() {
                    outline.functions.entry(range.start).or_insert(offset);
                }
            } else {
                decoder.cursor.skip_attributes(abbreviation)?;
            }
            let is_container = matches!(
                abbreviation.tag,
                DW_TAG_namespace | DW_TAG_class_type | DW_TAG_structure_type | DW_TAG_union_type
            );
            open.extend(abbreviation.has_children.then_some(is_container.then_some(offset)));
        }
        Ok(outline)
    }
}

struct Reader<'r, 'a> {
    input: &'r Input<'a>,
    /// The callees' unit in the image, and the one that has their entries. They differ for split DWARF.
    unit: &'r Unit<'a>,
    entries: &'r Unit<'a>,
    stack_pointer: Register,
    /// By the offset of their unit.
    outlines: HashMap<usize, Outline>,
    files: HashMap<usize, Arc<[SourceFile]>>,
}

/// An entry, and then those that it inherits from: its abstract origins, and after those its specification.
struct Lineage<'r, 'a> {
    entries: Vec<(&'r Unit<'a>, usize, Entry<'a>)>,
    /// The index of the last origin, which declares it.
    origin: usize,
}

impl<'r, 'a> Lineage<'r, 'a> {
    fn get(&self, name: DwAt) -> Option<(&'r Unit<'a>, &Value<'a>)> {
        self.entries.iter().find_map(|(unit, _, entry)| Some((*unit, entry.get(name)?)))
    }

    fn number(&self, name: DwAt) -> Option<(&'r Unit<'a>, u64)> {
        self.entries.iter().find_map(|(unit, _, entry)| Some((*unit, entry.number(name)?)))
    }

    /// A value that means the same in any unit of the image.
    fn portable(&self, name: DwAt) -> Option<Value<'static>> {
        let (unit, value) = self.get(name)?;
        unit.text(value).map(Value::Text).or_else(|| match *value {
            Value::Entry(id) if unit.home == Home::Info => Some(Value::Entry(id)),
            Value::Encoded { form: DW_FORM_flag | DW_FORM_flag_present, number, .. } => {
                (number != 0).then_some(Value::TRUE)
            }
            Value::Encoded { form: DW_FORM_implicit_const, number, .. } => {
                let mut bytes = Vec::new();
                bytes.push_signed(number as i64);
                Some(Value::Encoded { form: DW_FORM_sdata, number, bytes: bytes.into() })
            }
            Value::Encoded { form, number, ref bytes } if unit.home == Home::Info => {
                Some(Value::Encoded { form, number, bytes: bytes.to_vec().into() })
            }
            _ => None,
        })
    }
}

impl<'r, 'a> Reader<'r, 'a> {
    fn outline(&mut self, unit: &Unit) -> &Outline {
        self.outlines.entry(unit.extent.start).or_insert_with(|| Outline::of(unit).unwrap_or_default())
    }

    fn function_at(&mut self, address: u64) -> Option<Scope> {
        let offset = *self.outline(self.entries).functions.get(&address)?;
        let entry = entry_at(self.entries, offset, true).ok()?;
        // Only the variables of copies need these, and a split unit gives none.
        let portable = |value: &[u8]| self.portable(self.entries, value);
        let calls = if self.entries.home == Home::Split {
            Vec::new()
        } else {
            calls::of(&entry, self.entries.encoding, &portable)
        };
        Some(Scope { calls, ..self.scope(&entry)? })
    }

    fn scope(&mut self, entry: &Entry<'a>) -> Option<Scope> {
        let mut scope = Scope { ranges: entry.ranges().to_vec(), ..Scope::default() };
        if entry.tag != DW_TAG_lexical_block {
            let lineage = self.lineage(self.entries, entry)?;
            scope.call = self.position(&lineage, [DW_AT_call_file, DW_AT_call_line, DW_AT_call_column]);
            scope.function = Some(self.function(&lineage)?);
        }
        for child in &entry.children {
            match child.tag {
                DW_TAG_lexical_block | DW_TAG_inlined_subroutine => scope.scopes.extend(self.scope(child)),
                DW_TAG_formal_parameter | DW_TAG_variable => scope.variables.extend(self.variable(child)),
                _ => {}
            }
        }
        Some(scope)
    }

    fn lineage(&self, unit: &'r Unit<'a>, entry: &Entry<'a>) -> Option<Lineage<'r, 'a>> {
        const LONGEST: usize = 8;
        let Some(Id::Input(offset)) = entry.id else { return None };
        let first = (unit, offset as usize, Entry::new(entry.tag, entry.attributes.clone()));
        let mut lineage = Lineage { entries: vec![first], origin: 0 };
        while lineage.entries.len() < LONGEST {
            let (unit, _, entry) = lineage.entries.last()?;
            let origin = entry.get(DW_AT_abstract_origin);
            let Some(&Value::Entry(Id::Input(offset))) = origin.or(entry.get(DW_AT_specification)) else {
                break;
            };
            lineage.origin += usize::from(origin.is_some() && lineage.origin + 1 == lineage.entries.len());
            let unit = match unit.home {
                Home::Split => *unit,
                _ => &self.input.units[self.input.unit_at(offset.into())?],
            };
            lineage.entries.push((unit, offset as usize, entry_at(unit, offset as usize, false).ok()?));
        }
        Some(lineage)
    }

    fn declaration(&mut self, lineage: &Lineage) -> Declaration {
        let names = [
            DW_AT_name,
            DW_AT_linkage_name,
            DW_AT_MIPS_linkage_name,
            DW_AT_type,
            DW_AT_prototyped,
            DW_AT_artificial,
        ];
        let (unit, offset, _) = lineage.entries[lineage.origin];
        Declaration {
            key: Key(self.in_image(unit).extent.start, offset as u64),
            attributes: names.into_iter().filter_map(|name| Some((name, lineage.portable(name)?))).collect(),
            position: self.position(lineage, [DW_AT_decl_file, DW_AT_decl_line, DW_AT_decl_column]),
        }
    }

    fn in_image<'u>(&self, unit: &'u Unit<'u>) -> &'u Unit<'u>
    where
        'r: 'u,
    {
        if unit.home == Home::Split { self.unit } else { unit }
    }

    fn position(&mut self, lineage: &Lineage, [file, line, column]: [DwAt; 3]) -> Option<Position> {
        let (unit, file) = lineage.number(file)?;
        let unit = self.in_image(unit);
        let files = self.files.entry(unit.extent.start).or_insert_with(|| files_of(self.input, unit));
        let [line, column] = [line, column].map(|name| lineage.number(name).map_or(0, |(_, number)| number));
        Some(Position { file: files.get(file as usize)?.clone(), line, column })
    }

    fn function(&mut self, lineage: &Lineage<'r, 'a>) -> Option<Function> {
        lineage.get(DW_AT_name).or(lineage.get(DW_AT_linkage_name))?;
        let mut function = Function { declaration: self.declaration(lineage), ..Function::default() };

        let (unit, offset, _) = lineage.entries[lineage.origin];
        for child in entry_at(unit, offset, true).ok()?.children {
            // A split unit's types cannot be named from outside it.
            if child.tag == DW_TAG_formal_parameter && unit.home != Home::Split {
                let lineage = self.lineage(unit, &child)?;
                function.parameters.push(self.declaration(&lineage));
            }
        }

        let &(unit, offset, _) = lineage.entries.last()?;
        for container in self.outline(unit).containers.iter().rev().filter(|extent| extent.contains(&offset))
        {
            let entry = entry_at(unit, container.start, false).ok()?;
            function.context.push((entry.tag, entry.get(DW_AT_name).and_then(|name| unit.text(name))));
        }
        Some(function)
    }

    fn variable(&mut self, entry: &Entry<'a>) -> Option<Variable> {
        let lineage = self.lineage(self.entries, entry).filter(|_| self.entries.home != Home::Split)?;
        // An `extern` declaration would hide the variable that it names.
        lineage.get(DW_AT_name).filter(|_| lineage.get(DW_AT_declaration).is_none())?;
        let portable =
            |unit, range: Range<u64>, expression: &[u8]| Some((range, self.portable(unit, expression)?));
        let locations = match lineage.get(DW_AT_location) {
            Some((unit, Value::Expression(expression))) => {
                portable(unit, 0..u64::MAX, expression).into_iter().collect()
            }
            Some((unit, Value::Locations { list, .. })) => (list.iter())
                .filter(|location| location.range != EVERYWHERE)
                .filter_map(|location| portable(unit, location.range.clone(), &location.expression))
                .collect(),
            _ => Vec::new(),
        };
        let constant = lineage.portable(DW_AT_const_value);
        Some(Variable { tag: entry.tag, declaration: self.declaration(&lineage), constant, locations })
    }

    /// An expression for a copy. A copy has the callee's registers and memory, but no frame, and the callee's other
    /// entries do not describe it. Entry values are left in, for the call to replace.
    fn portable(&self, unit: &Unit, expression: &[u8]) -> Option<Vec<u8>> {
        let mut output = Vec::new();
        rebuild(expression, unit.encoding, &mut output, |operation, bytes, output| {
            match operation {
                Operation::AddressIndex { index } | Operation::ConstantIndex { index } => {
                    let is_address = matches!(operation, Operation::AddressIndex { .. });
                    output.push(if is_address { DW_OP_addr.0 } else { DW_OP_const8u.0 });
                    output.push_fixed(unit.addresses.get(index.0 as u64).ok()?, 8);
                }
                Operation::Register { register } | Operation::RegisterOffset { register, .. }
                    if register == self.stack_pointer =>
                {
                    return None;
                }
                Operation::FrameOffset { .. }
                | Operation::CallFrameCFA
                | Operation::ParameterRef { .. }
                | Operation::ImplicitPointer { .. }
                | Operation::VariableValue { .. }
                | Operation::Call { .. }
                | Operation::TypedLiteral { .. }
                | Operation::Deref { base_type: UnitOffset(1..), .. }
                | Operation::RegisterOffset { base_type: UnitOffset(1..), .. }
                | Operation::Convert { base_type: UnitOffset(1..) }
                | Operation::Reinterpret { base_type: UnitOffset(1..) } => return None,
                _ => output.extend_from_slice(bytes),
            }
            Some(())
        })?;
        Some(output)
    }
}
