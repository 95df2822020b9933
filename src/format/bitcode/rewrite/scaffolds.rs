//! Writes the functions that a slice has and its module has not: scaffolds, and the bodies of stand-ins.

use super::{
    super::{
        FunctionAttribute::{Naked, NoInline},
        Linkage,
        attributes::{self, FunctionAttribute},
        constants::INLINE_ASSEMBLY,
        global::{self, AMDGPU_KERNEL, FUNCTION_ATTRIBUTES},
        instructions::{
            ALLOCA, CALL, DECLARE_BLOCKS, GEP, HAS_SIGNATURE, IS_TAIL_CALL, LOAD, RETURN, STORE, UNREACHABLE,
        },
        layout::Form,
        types::{ARRAY, FUNCTION, INTEGER, POINTER, STRUCT, VOID},
    },
    Field, Scaffold, Slice, StandIn,
    function::{Body, Instruction},
};
use crate::base::Result;

/// The address space of an AMD GPU's stack.
const PRIVATE_ADDRESS_SPACE: u64 = 5;
/// The smallest work-groups, which leave an AMD function all registers.
const SMALLEST_WORK_GROUPS: (&str, &str) = ("amdgpu-flat-work-group-size", "1,32");
/// What an AMD function is passed besides its arguments, unless the call has the attribute `amdgpu-no-NAME`.
#[rustfmt::skip]
const IMPLICIT_ARGUMENTS: &[&str] = &[
    "cluster-id-x", "cluster-id-y", "cluster-id-z", "dispatch-id", "dispatch-ptr", "implicitarg-ptr", "lds-kernel-id",
    "queue-ptr", "workgroup-id-x", "workgroup-id-y", "workgroup-id-z", "workitem-id-x", "workitem-id-y", "workitem-id-z",
];

/// LLVM's time for one statement of assembly grows with the square of its outputs.
const OUTPUTS_AT_ONCE: usize = 8;

// Alignments are stored as their logarithm plus 1.
const BYTE_ALIGNED: u64 = 1;
const WORD_ALIGNED: u64 = 3;
/// In the alignment of an `alloca`, this says that the type is that of the object and not of the pointer.
const ALLOCA_HAS_EXPLICIT_TYPE: u64 = 1 << 6;
const VOLATILE: u64 = 1;
const HAS_SIDE_EFFECTS: u64 = 1;
const DEFAULT_CONVENTION: u64 = 0;

/// A function body of one basic block, as it is being written.
struct BodyBuilder {
    body: Body,
    /// The number of arguments and results so far.
    locals: u64,
}

impl BodyBuilder {
    fn new(arguments: usize) -> Self {
        let mut builder = Self { body: Body::default(), locals: arguments as u64 };
        builder.add(DECLARE_BLOCKS, [Field::Plain(1)]);
        builder
    }

    fn add(&mut self, code: u64, fields: impl IntoIterator<Item = Field>) {
        let start = self.body.fields.len();
        self.body.fields.extend(fields);
        self.body.instructions.push(Instruction { code, fields: start..self.body.fields.len(), locals: self.locals });
    }

    /// Counts the result of the instruction that was added last, and gives it as an operand.
    fn result(&mut self) -> Field {
        self.locals += 1;
        local(self.locals - 1)
    }

    fn call(&mut self, callee: &Callee, arguments: impl IntoIterator<Item = Field>) -> Option<Field> {
        let plain = [callee.attributes, callee.flags | HAS_SIGNATURE, callee.signature].map(Field::Plain);
        self.add(CALL, plain.into_iter().chain([callee.value]).chain(arguments));
        callee.gives_value.then(|| self.result())
    }

    fn end(mut self, code: u64, operand: Option<Field>) -> Body {
        self.add(code, operand);
        self.body
    }
}

/// What a call says about the function that it calls.
struct Callee {
    value: Field,
    signature: u64,
    gives_value: bool,
    /// The list of the call's attributes, counted from 1.
    attributes: u64,
    flags: u64,
}

fn local(place: u64) -> Field {
    Field::Local(Form::Relative, place)
}

fn constant(number: u64) -> Field {
    Field::Value(Form::Relative, number)
}

impl Slice<'_> {
    /// It must come after all members.
    pub(super) fn add_scaffold(&mut self, scaffold: &Scaffold) -> Result<()> {
        match scaffold {
            Scaffold::OutsideCaller { function, name } => self.add_outside_caller(*function, name),
            Scaffold::SharedMemoryUsers(variable) => self.add_shared_memory_users(*variable),
            Scaffold::Reporter { calls, assembly } => self.add_reporter(calls, assembly),
            Scaffold::RegisterUser(registers) => {
                let body = self.stand_in_body(0, &StandIn { read: registers.clone(), ..StandIn::default() });
                let (key, value) = SMALLEST_WORK_GROUPS;
                self.add_discarded_function(attributes::string_pair(key, value), body);
                Ok(())
            }
        }
    }

    fn add_outside_caller(&mut self, function: usize, name: &[u8]) -> Result<()> {
        let global = &self.graph.module.globals[function];
        let parameters = self.graph.types.signature(global.value_type)?.parameters.len();
        let callee = self.callee_without_inlining(function, Vec::new())?;
        let mut body = BodyBuilder::new(parameters);
        let result = body.call(&callee, (0..parameters as u64).map(local));

        let mut groups = self.parameter_attribute_groups(function)?;
        let target = self.target_attributes(function)?;
        groups.push(self.new_function_group(&[NoInline], target));
        let mut record =
            global::function_record(callee.signature, global.calling_convention, Linkage::AvailableExternally);
        record.set(FUNCTION_ATTRIBUTES, self.new_attribute_list(groups));
        self.add_scaffold_function(name.to_vec(), record, body.end(RETURN, result));
        Ok(())
    }

    fn add_shared_memory_users(&mut self, variable: usize) -> Result<()> {
        let byte = self.new_type(INTEGER, vec![u8::BITS.into()]);
        let word = self.new_type(INTEGER, vec![u32::BITS.into()]);
        let pointer = self.new_type(POINTER, vec![0]);

        let mut body = BodyBuilder::new(1);
        let start = constant(self.globals.number(variable, true)?);
        body.add(GEP, [Field::Plain(0), Field::Plain(byte), start, local(0)]);
        let address = body.result();
        body.add(LOAD, [address, Field::Plain(byte), Field::Plain(BYTE_ALIGNED), Field::Plain(VOLATILE)]);
        let value = body.result();
        body.add(STORE, [address, value, Field::Plain(BYTE_ALIGNED), Field::Plain(VOLATILE)]);
        let signature = self.void_signature(&[word]);
        let record = global::function_record(signature, DEFAULT_CONVENTION, Linkage::Internal);
        let user = self.add_scaffold_function(Vec::new(), record, body.end(RETURN, None));

        // With a second kernel, LLVM lays the variable out for the whole module and not for one kernel.
        for _ in 0..2 {
            let mut body = BodyBuilder::new(2);
            body.add(STORE, [local(0), constant(user), Field::Plain(BYTE_ALIGNED), Field::Plain(VOLATILE)]);
            let unknown = Callee { value: local(0), signature, gives_value: false, attributes: 0, flags: 0 };
            body.call(&unknown, [local(1)]);
            let own_signature = self.void_signature(&[pointer, word]);
            let record = global::function_record(own_signature, AMDGPU_KERNEL, Linkage::Internal);
            self.add_scaffold_function(Vec::new(), record, body.end(RETURN, None));
        }
        Ok(())
    }

    fn add_reporter(&mut self, calls: &[(usize, bool)], assembly: &str) -> Result<()> {
        let graph = self.graph;
        let mut body = BodyBuilder::new(0);
        // An indirect call counts the registers of every function in the module, so this one must keep nothing in any.
        let left_out = |name| attributes::string_pair(&format!("amdgpu-no-{name}"), "");
        let passes_nothing: Vec<u64> = IMPLICIT_ARGUMENTS.iter().flat_map(left_out).collect();
        for &(function, is_tail) in calls {
            let mut callee = self.callee_without_inlining(function, passes_nothing.clone())?;
            if is_tail {
                callee.flags |= IS_TAIL_CALL;
            }
            let mut arguments = Vec::new();
            for &parameter in graph.types.signature(graph.module.globals[function].value_type)?.parameters {
                let of_type = self.type_number(parameter)?;
                arguments.push(constant(self.poison(of_type)));
            }
            // LLVM removes a call that has no effect, and then the function.
            if let Some(result) = body.call(&callee, arguments) {
                let pointer = self.new_type(POINTER, vec![0]);
                let nowhere = constant(self.poison(pointer));
                body.add(STORE, [nowhere, result, Field::Plain(WORD_ALIGNED), Field::Plain(VOLATILE)]);
            }
        }
        // A dollar sign would stand for an operand.
        self.add_assembly(&mut body, &assembly.replace('$', "$$"), &[], &[], &[]);
        let target = calls.first().map(|&(function, _)| self.target_attributes(function)).transpose()?;
        self.add_discarded_function(target.unwrap_or_default(), body.end(UNREACHABLE, None));
        Ok(())
    }

    /// The list of a function's attributes for its stand-in, counted from 1.
    pub(super) fn stand_in_attributes(&mut self, function: usize) -> Result<u64> {
        let mut groups = self.parameter_attribute_groups(function)?;
        let own = self.graph.function_attributes(function)?.concat();
        // Unless it is naked, it would save the registers that it writes.
        groups.push(self.new_function_group(&[Naked, NoInline], own));
        Ok(self.new_attribute_list(groups))
    }

    pub(super) fn stand_in_body(&mut self, arguments: usize, stand_in: &StandIn) -> Body {
        let word = self.new_type(INTEGER, vec![u32::BITS.into()]);
        let mut body = BodyBuilder::new(arguments);
        let mut inputs: Vec<AssemblyInput<'_>> = Vec::new();
        if let Some((size, register)) = &stand_in.array {
            let byte = self.new_type(INTEGER, vec![u8::BITS.into()]);
            let array = self.new_type(ARRAY, vec![*size, byte]);
            let count = Field::Value(Form::Absolute, self.small_integer(word, 1));
            let alignment = Field::Plain(WORD_ALIGNED | ALLOCA_HAS_EXPLICIT_TYPE);
            let space = Field::Plain(PRIVATE_ADDRESS_SPACE);
            body.add(ALLOCA, [Field::Plain(array), Field::Plain(word), count, alignment, space]);
            let of_type = self.new_type(POINTER, vec![PRIVATE_ADDRESS_SPACE]);
            inputs.push(AssemblyInput { register, of_type, value: body.result() });
            self.add_assembly(&mut body, "", &[], &inputs, &[]);
            inputs.clear();
        }
        // An undefined value takes no instruction to get into its register, which therefore is not written.
        let value = constant(self.poison(word));
        inputs.extend(stand_in.read.iter().map(|register| AssemblyInput { register, of_type: word, value }));
        self.add_assembly(&mut body, "", &[], &inputs, &[]);
        for written in stand_in.written.chunks(OUTPUTS_AT_ONCE) {
            self.add_assembly(&mut body, "", written, &[], &[]);
        }
        self.add_assembly(&mut body, "", &[], &[], &stand_in.clobbered);
        body.end(UNREACHABLE, None)
    }

    /// Adds inline assembly whose `outputs` are 32-bit registers.
    fn add_assembly(
        &mut self,
        body: &mut BodyBuilder,
        text: &str,
        outputs: &[String],
        inputs: &[AssemblyInput<'_>],
        clobbers: &[String],
    ) {
        const NOT_VARIADIC: u64 = 0;
        const NOT_PACKED: u64 = 0;
        let word = self.new_type(INTEGER, vec![u32::BITS.into()]);
        let result = match outputs.len() {
            0 => self.new_type(VOID, Vec::new()),
            1 => word,
            count => self.new_type(STRUCT, [vec![NOT_PACKED], vec![word; count]].concat()),
        };
        let parameters = inputs.iter().map(|input| input.of_type);
        let signature = self.new_type(FUNCTION, [NOT_VARIADIC, result].into_iter().chain(parameters).collect());

        let mut constraints: Vec<String> = outputs.iter().map(|register| format!("={{{register}}}")).collect();
        constraints.extend(inputs.iter().map(|input| format!("{{{}}}", input.register)));
        constraints.extend(clobbers.iter().map(|register| format!("~{{{register}}}")));
        let mut fields = vec![signature, HAS_SIDE_EFFECTS];
        for string in [text, &constraints.join(",")] {
            fields.push(string.len() as u64);
            fields.extend(string.bytes().map(u64::from));
        }
        let pointer = self.new_type(POINTER, vec![0]);
        let value = constant(self.new_constant(pointer, INLINE_ASSEMBLY, fields));
        let callee = Callee { value, signature, gives_value: !outputs.is_empty(), attributes: 0, flags: 0 };
        body.call(&callee, inputs.iter().map(|input| input.value));
    }

    fn callee_without_inlining(&mut self, function: usize, other_attributes: Vec<u64>) -> Result<Callee> {
        let global = &self.graph.module.globals[function];
        let mut groups = self.parameter_attribute_groups(function)?;
        groups.push(self.new_function_group(&[NoInline], other_attributes));
        Ok(Callee {
            value: constant(self.globals.number(function, false)?),
            signature: self.type_number(global.value_type)?,
            gives_value: self.graph.types.signature(global.value_type)?.gives_value,
            attributes: self.new_attribute_list(groups),
            flags: global.calling_convention << 1,
        })
    }

    /// The slice's numbers of the groups that describe a function's result and parameters.
    fn parameter_attribute_groups(&mut self, function: usize) -> Result<Vec<u64>> {
        let mut groups = Vec::new();
        for &old in self.graph.attribute_groups_of(function)? {
            if !attributes::is_about_whole_function(self.graph.attribute_group(old)?) {
                groups.push(self.attribute_group(old)?);
            }
        }
        Ok(groups)
    }

    /// The fields of the attributes that say which processor a function is for, and how it is to be compiled.
    fn target_attributes(&self, function: usize) -> Result<Vec<u64>> {
        let all = self.graph.function_attributes(function)?;
        Ok(all.into_iter().filter(|attribute| attributes::has_string_key(attribute)).flatten().copied().collect())
    }

    fn new_function_group(&mut self, added: &[FunctionAttribute], others: Vec<u64>) -> u64 {
        let fields = added.iter().flat_map(|attribute| attribute.fields()).chain(others);
        self.new_attribute_group([attributes::WHOLE_FUNCTION].into_iter().chain(fields))
    }

    fn void_signature(&mut self, parameters: &[u64]) -> u64 {
        let void = self.new_type(VOID, Vec::new());
        self.new_type(FUNCTION, [&[0, void], parameters].concat())
    }

    /// Adds a naked function with no parameters to the section that never reaches the image.
    fn add_discarded_function(&mut self, other_attributes: Vec<u64>, body: Body) {
        let signature = self.void_signature(&[]);
        let mut record = global::function_record(signature, DEFAULT_CONVENTION, Linkage::External);
        let group = self.new_function_group(&[Naked, NoInline], other_attributes);
        record.set(FUNCTION_ATTRIBUTES, self.new_attribute_list(vec![group]));
        self.set_section(&mut record, Scaffold::SECTION.as_bytes());
        self.add_unlisted_function(record, body);
    }
}

/// An input of inline assembly.
struct AssemblyInput<'r> {
    register: &'r str,
    of_type: u64,
    value: Field,
}
