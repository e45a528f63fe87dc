//! Makes the entries for inlined code, in the shape that a compiler gives them.
//!
//! Each copy is a `DW_TAG_inlined_subroutine` that holds the callee's own scopes and variables. Its abstract
//! origin is a new entry of the caller's unit. The callee's own entry would not do: a debugger would inherit its
//! addresses, gdb looks for copies only in units that declare the name, and a split unit cannot refer to another.

use std::ops::Range;

use foldhash::HashMap;
use gimli::Encoding;
use gimli::constants::*;

use super::calls::{Arguments, survives_calls};
use super::displaced;
use super::files::Files;
use super::moves::Moves;
use crate::base::sorted::merge;
use crate::debug::entry::{Attribute, Entry, Id, Location, Text, Value};
use crate::debug::read::callee::{Callee, Declaration, Function, Key, Position, Scope, Variable};
use crate::debug::read::calls::Call;
use crate::debug::read::lines::{Place, Sequences, SourceFile};
use crate::layout::{InlinedCopy, Role};

const CALL: [DwAt; 3] = [DW_AT_call_file, DW_AT_call_line, DW_AT_call_column];
const DECLARED: [DwAt; 3] = [DW_AT_decl_file, DW_AT_decl_line, DW_AT_decl_column];

/// A new entry that an index of names must lead to.
pub struct Named {
    pub id: Id,
    pub tag: DwTag,
    pub name: Text,
}

/// The new entries of one unit.
pub struct Additions<'m, 'f> {
    moves: &'m Moves<'m>,
    pub encoding: Encoding,
    /// The input's rows and the files of the unit's line table, if it has one.
    lines: Option<(&'f Sequences, &'f mut Files)>,
    /// Whether its entries can name the types of other units. If not, copies get no variables.
    has_types: bool,
    declared: HashMap<Key, Id>,
    count: u32,
    /// Those that go at the end of the unit.
    pub entries: Vec<Entry<'m>>,
    /// Those that go into the current function.
    pub call_sites: Vec<Entry<'m>>,
    pub named: Vec<Named>,
}

/// Puts the range that has the entry first, and starts it there. That is where gdb sets a breakpoint.
pub fn lead_with(entry: u64, ranges: &mut Vec<Range<u64>>) {
    let Some(index) = ranges.iter().position(|range| range.contains(&entry)) else { return };
    if ranges[index].start < entry {
        ranges.push(ranges[index].start..entry);
        ranges[index].start = entry;
    }
    ranges[..=index].rotate_right(1);
}

/// Takes the copies whose calls lie in a scope. Inner scopes must have had their turn.
pub fn claim<'c>(scope: &[Range<u64>], copies: &mut Vec<&'c InlinedCopy>) -> Vec<&'c InlinedCopy> {
    copies.extract_if(.., |copy| scope.iter().any(|range| range.contains(&copy.site()))).collect()
}

/// One copy, while its entries are made.
struct Instance<'i> {
    copy: &'i InlinedCopy,
    callee: &'i Callee,
    arguments: Arguments,
    /// The copies within it that no scope has claimed yet.
    nested: Vec<&'i InlinedCopy>,
}

impl<'m, 'f> Additions<'m, 'f> {
    pub fn new(
        moves: &'m Moves<'m>,
        encoding: Encoding,
        lines: Option<(&'f Sequences, &'f mut Files)>,
        has_types: bool,
    ) -> Self {
        let (declared, entries, call_sites, named) = Default::default();
        Additions { moves, encoding, lines, has_types, declared, count: 0, entries, call_sites, named }
    }

    /// For a copy in one of the unit's own functions, which has these calls.
    pub fn subroutine(&mut self, copy: &InlinedCopy, calls: &[Call]) -> Option<Entry<'m>> {
        let call = match self.lines.as_ref().and_then(|(rows, _)| rows.place_at(copy.site())) {
            Some(Place { file, line, column, .. }) => position(CALL, [file, line, column].map(u64::from)),
            None => self.position(CALL, Some(&unknown())),
        };
        let arguments = Call::within(calls, &copy.call).map(|call| Arguments(call.arguments.clone()));
        let subroutine = self.instance(copy, call, arguments.unwrap_or_default())?;
        // gdb takes a copy for the meaning of its name in the whole scope around it, and `print callee(1)` would
        // jump into it. A block of its own keeps that from the rest of the caller.
        let ranges = (DW_AT_ranges, Value::Ranges(subroutine.ranges().into()));
        Some(Entry { children: vec![subroutine], ..Entry::new(DW_TAG_lexical_block, vec![ranges]) })
    }

    /// For a copy that has replaced a tail call of `outer`.
    fn nested_subroutine(&mut self, copy: &InlinedCopy, outer: &Instance) -> Option<Entry<'m>> {
        let call = outer.callee.lines.place_at(copy.site()).and_then(|place| {
            let file = outer.callee.files.get(place.file as usize)?.clone();
            Some(Position { file, line: place.line.into(), column: place.column.into() })
        });
        let call = self.position(CALL, Some(&call.unwrap_or_else(unknown)));
        let arguments = Call::within(&outer.callee.scope.calls, &copy.call)
            .map(|call| outer.arguments.pass_on(call, self.encoding));
        self.instance(copy, call, arguments.unwrap_or_default())
    }

    fn instance(
        &mut self,
        copy: &InlinedCopy,
        call: Vec<Attribute<'m>>,
        arguments: Arguments,
    ) -> Option<Entry<'m>> {
        let callee = self.moves.callee(copy)?;
        for call in callee.scope.calls.iter().filter(|_| self.has_types) {
            let site =
                copy.return_address(call.byte).and_then(|at| arguments.call_site(call, at, self.encoding));
            self.call_sites.extend(site);
        }
        let mut instance = Instance { copy, callee, arguments, nested: copy.inlined().iter().collect() };
        let mut entry = self.scope(&callee.scope, &mut instance, Some(copy.entry))?;
        entry.attributes.extend(call);
        Some(entry)
    }

    fn scope(&mut self, scope: &'m Scope, instance: &mut Instance, start: Option<u64>) -> Option<Entry<'m>> {
        let (mut ranges, mut first) = (Vec::new(), None);
        for range in &scope.ranges {
            instance.copy.for_each_piece(range, |piece| {
                first.get_or_insert(piece.new.start);
                ranges.push(piece.new);
            });
        }
        merge(&mut ranges);
        let start = start.or(first)?;

        let mut entry = Entry::new(DW_TAG_lexical_block, Vec::new());
        if let Some(function) = &scope.function {
            lead_with(start, &mut ranges);
            entry.tag = DW_TAG_inlined_subroutine;
            entry.id = Some(self.name(entry.tag, &function.declaration.attributes));
            entry.set(DW_AT_abstract_origin, Value::Entry(self.declare(function)));
            entry.set(DW_AT_entry_pc, Value::Address(start));
        }
        entry.set(DW_AT_ranges, Value::Ranges(ranges));
        entry.attributes.extend(self.position(CALL, scope.call.as_ref()));

        if self.has_types {
            entry
                .children
                .extend(scope.variables.iter().map(|variable| self.variable(variable, scope, instance)));
        }
        entry.children.extend(scope.scopes.iter().filter_map(|inner| self.scope(inner, instance, None)));
        for inner in claim(&scope.ranges, &mut instance.nested) {
            entry.children.extend(self.nested_subroutine(inner, instance));
        }
        Some(entry)
    }

    fn variable(&mut self, variable: &'m Variable, scope: &Scope, instance: &Instance) -> Entry<'m> {
        let Variable { tag, declaration, constant, locations } = variable;
        let mut parameters = scope.function.iter().flat_map(|function| &function.parameters);
        let origin = parameters
            .find(|other| other.key == declaration.key)
            .and_then(|other| self.declared.get(&other.key));
        let mut entry = match origin {
            Some(&origin) => Entry::new(*tag, vec![(DW_AT_abstract_origin, Value::Entry(origin))]),
            None => self.declaration(*tag, declaration),
        };

        let mut list = Vec::new();
        for (range, expression) in locations {
            let Some(whole) = instance.arguments.substitute(expression, self.encoding) else { continue };
            let is_lasting = survives_calls(&whole, self.encoding, self.moves.program);
            let (facts, encoding) = (self.moves.program.arch.facts(), self.encoding);
            instance.copy.for_each_piece(range, |piece| {
                // The callee never expected to be looked at once its tail call had begun, or had returned.
                let range = match piece.role {
                    Role::Moved | Role::Duplicate => piece.new,
                    Role::TailCall | Role::Inlined if is_lasting => piece.new,
                    Role::TailCall if piece.old.end - piece.old.start > 1 => {
                        piece.new.start..piece.new.start + 1
                    }
                    _ => return,
                };
                self.moves.map.for_each_alteration(range, |range, alteration| {
                    // What stands for an entry value names the caller's registers.
                    let expression = match whole == &expression[..] {
                        true => displaced::follow(facts, &whole, encoding, &alteration.inlined),
                        false => {
                            displaced::follow(facts, &expression[..].into(), encoding, &alteration.inlined)
                                .filter(|moved| moved[..] == expression[..])
                                .and_then(|_| displaced::follow(facts, &whole, encoding, &alteration.own))
                        }
                    };
                    list.extend(expression.map(|expression| Location {
                        range,
                        expression,
                        ..Location::default()
                    }));
                });
            });
        }
        join(&mut list);
        match constant {
            _ if !list.is_empty() => entry.set(DW_AT_location, Value::Locations { list, has_views: false }),
            Some(constant) => entry.set(DW_AT_const_value, constant.clone()),
            None => {}
        }
        entry
    }

    /// Returns the abstract entry of a function.
    fn declare(&mut self, function: &Function) -> Id {
        if let Some(&id) = self.declared.get(&function.declaration.key) {
            return id;
        }
        let mut entry = self.origin(DW_TAG_subprogram, &function.declaration);
        entry.set(DW_AT_inline, Value::Number(DW_INL_inlined.0.into()));
        if self.has_types {
            entry.children.extend(
                function.parameters.iter().map(|parameter| self.origin(DW_TAG_formal_parameter, parameter)),
            );
        }
        for (tag, name) in function.context.iter().rev() {
            let name = name.iter().map(|name| (DW_AT_name, Value::Text(name.clone())));
            entry = Entry { children: vec![entry], ..Entry::new(*tag, name.collect()) };
            match *tag {
                DW_TAG_namespace => entry.id = Some(self.name(*tag, &entry.attributes)),
                _ => entry.set(DW_AT_declaration, Value::TRUE),
            }
        }
        self.entries.push(entry);
        self.declared[&function.declaration.key]
    }

    fn origin(&mut self, tag: DwTag, declaration: &Declaration) -> Entry<'m> {
        let id = self.next_id();
        self.declared.insert(declaration.key, id);
        Entry { id: Some(id), ..self.declaration(tag, declaration) }
    }

    fn declaration(&mut self, tag: DwTag, declaration: &Declaration) -> Entry<'m> {
        let mut entry = Entry::new(tag, declaration.attributes.clone());
        entry.attributes.retain(|(name, _)| self.has_types || *name != DW_AT_type);
        entry.attributes.extend(self.position(DECLARED, declaration.position.as_ref()));
        entry
    }

    fn position(&mut self, names: [DwAt; 3], at: Option<&Position>) -> Vec<Attribute<'m>> {
        let Some((at, (_, files))) = at.zip(self.lines.as_mut()) else { return Vec::new() };
        position(names, [files.number_of(&at.file).into(), at.line, at.column])
    }

    fn next_id(&mut self) -> Id {
        self.count += 1;
        Id::New(self.count - 1)
    }

    /// Returns an ID for an entry that goes by the names among these attributes.
    pub fn name(&mut self, tag: DwTag, attributes: &[Attribute]) -> Id {
        let id = self.next_id();
        for (_, value) in attributes {
            if let Value::Text(name) = value {
                self.named.push(Named { id, tag, name: name.clone() });
            }
        }
        id
    }
}

/// For a call without a line. Symbolizers would take a missing file for the unit's first.
fn unknown() -> Position {
    Position { file: SourceFile { name: "<unknown>".into(), ..SourceFile::default() }, line: 0, column: 0 }
}

/// A line or a column of 0 is unknown.
fn position(names: [DwAt; 3], numbers: [u64; 3]) -> Vec<Attribute<'static>> {
    let known = names.into_iter().zip(numbers).filter(|&(name, number)| number > 0 || name == names[0]);
    known.map(|(name, number)| (name, Value::Number(number))).collect()
}

/// Sorts locations, and joins those that continue each other.
pub fn join(list: &mut Vec<Location>) {
    list.sort_by_key(|location| location.range.start);
    list.dedup_by(|next, kept| {
        let joins = next.range.start == kept.range.end && next.expression == kept.expression;
        if joins {
            (kept.range.end, kept.views[1]) = (next.range.end, next.views[1]);
        }
        joins
    });
}
