//! Which globals a slice has, in which order, and their records. A *slice* is a new module with some of another's
//! definitions.
//!
//! The *members*, which are the globals taken from the module, come first. The functions of the *scaffolds* follow,
//! which fatlink adds to sway or to question the compiler. Last come the lists of what to keep, such as `llvm.used`.
//!
//! A member has three numbers: its *old index* in the module, its *place* in the selection, and its *new number* in the
//! slice.
//!
//! The *selection* is the caller's list of members and scaffolds, so a place is an index into that list of members.
//! [`Slice::add_globals`] is the first step of making a slice. A global's *record* is the list of numbers that declares
//! it in bitcode.

use std::{iter, mem};

use foldhash::HashMap;

use super::{
    super::{
        Graph, Kind, attributes,
        constants::{CST_CODE_AGGREGATE, CST_CODE_CE_CAST},
        global::{self, CONTENT, PARAMATTR, VALUE_TYPE},
        instructions::CAST_ADDRSPACECAST,
        layout::{Decoder, Operand},
        missing,
        stream::Record,
        types::{TYPE_CODE_ARRAY, TYPE_CODE_OPAQUE_POINTER},
        unknown,
    },
    KeepList, Presence, Scaffold, Selection, Slice, SliceMember,
    function::Body,
    names,
};
use crate::base::{Error, Result};

/// The section of LLVM's own lists.
const LIST_SECTION: &[u8] = b"llvm.metadata";
/// The assembler leaves a name with this prefix out of the object's symbols.
const TEMPORARY_PREFIX: &str = ".L";

/// The attributes that `AMDGPUPerfHintAnalysis` sets. It leaves a function alone that has both already.
const PERFORMANCE_HINTS: [&str; 2] = ["amdgpu-memory-bound", "amdgpu-wave-limiter"];

/// The slice's globals, which get their new numbers as they are first used.
pub(super) struct Globals<'s> {
    members: &'s [SliceMember],
    /// The place of each member, by its old index and [`SliceMember::is_address`].
    places: HashMap<(usize, bool), usize>,
    /// For each place, the member's new number if it has one yet.
    numbers: Vec<Option<u64>>,
    /// For each place, the places of the members that must come before that member.
    predecessors: Vec<Vec<usize>>,
    /// The members, by their new numbers.
    pub(super) order: Vec<&'s SliceMember>,
    /// The names of the globals that follow the members.
    pub(super) added_names: Vec<Vec<u8>>,
    /// The records of all globals, by their new numbers. They lack their names.
    pub(super) records: Vec<Record<'static>>,
    /// The old indexes of the slice's functions, by their old names.
    pub(super) functions: HashMap<&'s [u8], usize>,
    /// The lists of what to keep that the slice needs.
    lists: Vec<KeepList>,
    /// The new numbers of the scaffolds' functions that only a list keeps alive.
    kept_scaffolds: Vec<u64>,
    /// How many globals the finished slice will have.
    count: u64,
}

impl<'s> Globals<'s> {
    /// Takes in a selection, and gives no member a number yet.
    pub(super) fn select(graph: &'s Graph<'s>, selection: &'s Selection) -> Result<Self> {
        let Selection { members, scaffolds } = selection;
        let global_of = |member: &SliceMember| &graph.module.globals[member.index];
        let needs_definition = |member: &SliceMember| !matches!(member.presence, Presence::Declared | Presence::Opaque);
        if members.iter().any(|member| global_of(member).is_declaration && needs_definition(member)) {
            return Err(Error::unsupported("a slice cannot define what its module does not"));
        }
        let is_needed = |&list: &KeepList| {
            let keeps_scaffolds = list == KeepList::CompilerUsed && scaffolds.iter().any(Scaffold::is_for_optimiser);
            keeps_scaffolds || members.iter().any(|member| member.kept_by == Some(list))
        };
        let lists: Vec<KeepList> = KeepList::ALL.into_iter().filter(is_needed).collect();
        let scaffold_functions: usize = scaffolds.iter().map(Scaffold::function_count).sum();
        let functions = members.iter().filter(|member| global_of(member).kind == Kind::Function);
        let places = members.iter().map(|member| (member.index, member.is_address)).zip(0..).collect();
        Ok(Self {
            members,
            predecessors: members.iter().map(|member| predecessors(graph, member, &places)).collect(),
            places,
            numbers: vec![None; members.len()],
            order: Vec::new(),
            added_names: Vec::new(),
            records: Vec::new(),
            functions: functions.map(|member| (global_of(member).name, member.index)).collect(),
            count: (members.len() + scaffold_functions + lists.len()) as u64,
            lists,
            kept_scaffolds: Vec::new(),
        })
    }

    /// How many globals the finished slice will have, which is also the number of its first constant.
    pub(super) fn count(&self) -> u64 {
        self.count
    }

    /// The place of the member with this old index. If the slice has the function twice, `is_address` picks between the
    /// member whose address is taken and the member that is called.
    fn place(&self, index: usize, is_address: bool) -> Option<usize> {
        self.places.get(&(index, is_address)).or_else(|| self.places.get(&(index, !is_address))).copied()
    }

    /// The member with this old index, and its new number if it has one yet.
    pub(super) fn get(&self, index: usize) -> Option<(&'s SliceMember, Option<u64>)> {
        self.place(index, false).map(|place| (&self.members[place], self.numbers[place]))
    }

    /// The new number of the member with this old index, which gets one now if it has none. `is_address` says whether
    /// the use takes the member's address rather than calling it.
    pub(super) fn number(&mut self, index: usize, is_address: bool) -> Result<u64> {
        let place = self.place(index, is_address).ok_or_else(|| missing("a global"))?;
        Ok(self.number_at(place))
    }

    /// The new number of the member at this place. If it has none yet, its predecessors are numbered first.
    fn number_at(&mut self, place: usize) -> u64 {
        // Each list of predecessors is taken only once, so a cycle ends.
        let mut path = vec![(place, mem::take(&mut self.predecessors[place]).into_iter())];
        while let Some((last, earlier)) = path.last_mut() {
            match earlier.next() {
                Some(next) => path.push((next, mem::take(&mut self.predecessors[next]).into_iter())),
                None => {
                    self.next_number(*last);
                    path.pop();
                }
            }
        }
        self.next_number(place)
    }

    /// Gives the member the next number, unless it has one.
    fn next_number(&mut self, place: usize) -> u64 {
        *self.numbers[place].get_or_insert_with(|| {
            self.order.push(&self.members[place]);
            self.order.len() as u64 - 1
        })
    }
}

/// The places of the members that must come before `member`.
///
/// PTX must declare a variable before any initial value that mentions it. Where LLVM has to see to that itself, the
/// order differs from run to run.
fn predecessors(graph: &Graph<'_>, member: &SliceMember, places: &HashMap<(usize, bool), usize>) -> Vec<usize> {
    let is_variable = |index: usize| graph.module.globals[index].kind == Kind::Variable;
    if !graph.module.is_for_nvidia() || !is_variable(member.index) || member.presence != Presence::Defined {
        return Vec::new();
    }
    let mentioned = graph.nodes[member.index].references.iter().map(|reference| reference.global);
    mentioned.filter(|&index| is_variable(index)).filter_map(|index| places.get(&(index, false)).copied()).collect()
}

impl<'s> Slice<'s> {
    /// Adds the records and bodies of all globals.
    ///
    /// LTO visits the definitions that are not local in the module's order, and what it inlines can depend on that
    /// order, so these come first and keep it. The other members follow in the order of their use, and any that is not
    /// used goes by its name. Their order in the module would not do, since a function lies there where any other has
    /// first mentioned it.
    pub(super) fn add_globals(&mut self) -> Result<()> {
        let module = &self.graph.module;
        let members = self.globals.members;
        let is_visited_by_lto =
            |member: &SliceMember| member.presence == Presence::Defined && !member.linkage.is_local();
        let (mut visited, mut others): (Vec<usize>, Vec<usize>) =
            (0..members.len()).partition(|&place| is_visited_by_lto(&members[place]));
        visited.sort_by_key(|&place| members[place].index);
        others.sort_by_cached_key(|&place| {
            let member = &members[place];
            let name = names::stem(module, member).unwrap_or(names::requested_name(module, member));
            (member.presence == Presence::Declared, (self.rename)(name))
        });
        for &place in &visited {
            self.globals.number_at(place);
        }
        self.add_numbered_members()?;
        for place in others {
            self.globals.number_at(place);
            self.add_numbered_members()?;
        }
        self.selection.scaffolds.iter().try_for_each(|scaffold| self.add_scaffold(scaffold))?;
        self.add_keep_lists();
        Ok(())
    }

    /// Adds the members that have a number but no record yet, which may give numbers to further ones.
    fn add_numbered_members(&mut self) -> Result<()> {
        while let Some(&member) = self.globals.order.get(self.globals.records.len()) {
            self.add_member(member)?;
        }
        Ok(())
    }

    /// Adds a member's record, and then its body or its attachments.
    fn add_member(&mut self, member: &'s SliceMember) -> Result<()> {
        let graph = self.graph;
        let global = &graph.module.globals[member.index];
        let record = self.member_record(member)?;
        self.globals.records.push(record);

        match (&member.presence, graph.bodies[member.index]) {
            (Presence::Defined, Some(block)) => self.add_body(&block, global),
            (Presence::StandIn(stand_in), _) => {
                let arguments = graph.types.signature(global.value_type)?.parameters.len();
                let body = self.stand_in_body(arguments, stand_in);
                self.bodies.push(body);
                Ok(())
            }
            _ => self.add_global_attachments(member),
        }
    }

    /// The member's record with new numbers. What the record refers to is copied into the slice.
    fn member_record(&mut self, member: &'s SliceMember) -> Result<Record<'static>> {
        let graph = self.graph;
        let global = &graph.module.globals[member.index];
        let mut record = self.tables.globals[member.index].clone();
        let object_kind = graph.module.globals[graph.object(member.index)].kind;
        global.edit_for_slice(&mut record, member, object_kind);
        let mut operands = Vec::new();
        let layout = Kind::of(record.code).and_then(Kind::fields).ok_or_else(|| unknown("global"))?;
        Decoder::new(&record.fields, 0, &mut operands).finish(layout, "global")?;

        if record.code == Kind::Alias as u64
            && let Some(target) = global.initializer.and_then(|target| graph.constants.global(target))
            && let Some(operand) = operands.get_mut(CONTENT)
        {
            // An alias needs the member that is called, since the one whose address is taken may be only a declaration.
            *operand = Operand::Plain(self.globals.number(target, false)?);
        }
        record.fields = self.numbers(&operands)?;
        match member.presence {
            Presence::Opaque => {
                let value = self.poison(record.field(VALUE_TYPE));
                record.set(CONTENT, value + 1);
            }
            Presence::StandIn(_) => {
                record.set(PARAMATTR, self.stand_in_attributes(member.index)?);
                self.set_section(&mut record, Scaffold::SECTION.as_bytes());
            }
            Presence::Defined | Presence::Declared => {}
        }
        if let Some(is_memory_bound) = member.is_memory_bound {
            record.set(PARAMATTR, self.attributes_with_hints(member.index, is_memory_bound)?);
        }
        Ok(record)
    }

    /// Adds a list with the function's own attributes and both [`PERFORMANCE_HINTS`], and returns its number.
    fn attributes_with_hints(&mut self, function: usize, value: bool) -> Result<u64> {
        let own_groups = self.graph.attribute_groups_of(function)?.iter();
        let mut groups: Vec<u64> = own_groups.map(|&group| self.attribute_group(group)).collect::<Result<_>>()?;
        let hints = PERFORMANCE_HINTS.iter().flat_map(|key| attributes::string_pair(key, &value.to_string()));
        groups.push(self.new_attribute_group(iter::once(attributes::FUNCTION_INDEX).chain(hints)));
        Ok(self.new_attribute_list(groups))
    }

    /// Assigns the function or variable of `record` to the section with this name.
    pub(super) fn set_section(&mut self, record: &mut Record<'_>, name: &'s [u8]) {
        let kind = if record.code == Kind::Function as u64 { Kind::Function } else { Kind::Variable };
        record.set(kind.section_field(), self.sections.number(name) + 1);
    }

    /// Adds a function that `llvm.compiler.used` keeps alive, and returns its number. Its name ends in `suffix`, or in
    /// a count of the added globals if `suffix` is empty.
    pub(super) fn add_scaffold_function(&mut self, suffix: Vec<u8>, record: Record<'static>, body: Body) -> u64 {
        let number = self.globals.records.len() as u64;
        let suffix = if suffix.is_empty() { self.globals.added_names.len().to_string().into_bytes() } else { suffix };
        self.globals.added_names.push([Scaffold::PREFIX.as_bytes(), b"_", &suffix].concat());
        self.globals.records.push(record);
        self.globals.kept_scaffolds.push(number);
        self.bodies.push(body);
        number
    }

    /// Adds an exported function that gets no symbol.
    pub(super) fn add_unlisted_function(&mut self, record: Record<'static>, body: Body) {
        let name = format!("{TEMPORARY_PREFIX}{}_{}", Scaffold::PREFIX, self.globals.added_names.len());
        self.globals.added_names.push(name.into_bytes());
        self.globals.records.push(record);
        self.bodies.push(body);
    }

    /// Adds `llvm.compiler.used` and `llvm.used`, as far as the slice needs them.
    fn add_keep_lists(&mut self) {
        let pointer = self.new_type(TYPE_CODE_OPAQUE_POINTER, vec![0]);
        for list in self.globals.lists.clone() {
            let mut elements = Vec::new();
            for (member, number) in self.globals.order.clone().into_iter().zip(0..) {
                if member.kept_by == Some(list) {
                    elements.push(self.generic_pointer(member, number));
                }
            }
            if list == KeepList::CompilerUsed {
                elements.extend(&self.globals.kept_scaffolds);
            }
            let array = self.new_type(TYPE_CODE_ARRAY, vec![elements.len() as u64, pointer]);
            let content = self.new_constant(array, CST_CODE_AGGREGATE, elements);
            let mut record = global::list_record(array, content);
            self.set_section(&mut record, LIST_SECTION);
            self.globals.added_names.push(list.name().to_vec());
            self.globals.records.push(record);
        }
    }

    /// The value number of a pointer in address space 0 to the member whose new number is `number`.
    fn generic_pointer(&mut self, member: &SliceMember, number: u64) -> u64 {
        let address_space = self.graph.module.globals[member.index].address_space;
        if address_space == 0 {
            return number;
        }
        let member_pointer_type = self.new_type(TYPE_CODE_OPAQUE_POINTER, vec![address_space]);
        let generic_type = self.new_type(TYPE_CODE_OPAQUE_POINTER, vec![0]);
        self.new_constant(generic_type, CST_CODE_CE_CAST, vec![CAST_ADDRSPACECAST, member_pointer_type, number])
    }
}
