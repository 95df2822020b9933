//! Builds the functions that a slice has and its module has not. A *slice* is a new module with some of another's
//! definitions.
//!
//! A *scaffold* is code that is there only to sway or to question the compiler. A *stand-in* is a body that does
//! nothing, but uses the same registers and stack of an AMD GPU as the function that it replaces. [`Scaffold`] and
//! [`StandIn`] describe each kind.
//!
//! [`Slice::add_scaffold`] and [`Slice::stand_in_body`] are called while a slice's globals are added. They write LLVM's
//! instruction records directly, as a code and a list of [`Field`]s. A *group* is a set of attributes for a function,
//! its result or one parameter, and a *list* names the groups of one function or call.

use super::{
    super::{
        FunctionAttribute::{Naked, NoInline},
        Linkage,
        attributes::{self, FunctionAttribute},
        constants::CST_CODE_INLINEASM,
        global::{self, AMDGPU_KERNEL, PARAMATTR},
        instructions::{
            CALL_CCONV_SHIFT, CALL_EXPLICIT_TYPE, CALL_TAIL, FUNC_CODE_DECLAREBLOCKS, FUNC_CODE_INST_ALLOCA,
            FUNC_CODE_INST_CALL, FUNC_CODE_INST_GEP, FUNC_CODE_INST_LOAD, FUNC_CODE_INST_RET, FUNC_CODE_INST_STORE,
            FUNC_CODE_INST_UNREACHABLE,
        },
        layout::Form,
        types::{
            TYPE_CODE_ARRAY, TYPE_CODE_FUNCTION, TYPE_CODE_INTEGER, TYPE_CODE_OPAQUE_POINTER, TYPE_CODE_STRUCT_ANON,
            TYPE_CODE_VOID,
        },
    },
    Field, Scaffold, Slice, StandIn,
    function::{Body, Instruction},
};
use crate::base::Result;

/// The address space of an AMD GPU's stack.
const PRIVATE_ADDRESS_SPACE: u64 = 5;
/// The attribute for the smallest work-groups, which leaves an AMD function all registers.
const SMALLEST_WORK_GROUPS: (&str, &str) = ("amdgpu-flat-work-group-size", "1,32");
/// What an AMD function is passed besides its arguments, unless the call has the attribute `amdgpu-no-NAME`.
#[rustfmt::skip]
const IMPLICIT_ARGUMENTS: &[&str] = &[
    "cluster-id-x", "cluster-id-y", "cluster-id-z", "dispatch-id", "dispatch-ptr", "implicitarg-ptr", "lds-kernel-id",
    "queue-ptr", "workgroup-id-x", "workgroup-id-y", "workgroup-id-z", "workitem-id-x", "workitem-id-y", "workitem-id-z",
];

/// The most outputs that one statement of inline assembly gets. LLVM's time for a statement grows with the square of
/// its outputs.
const OUTPUTS_AT_ONCE: usize = 8;

// Alignments are stored as their logarithm plus 1.
const BYTE_ALIGNED: u64 = 1;
const FOUR_BYTE_ALIGNED: u64 = 3;
/// In the alignment field of an `alloca`, this flag says that the type is that of the object and not of the pointer.
const ALLOCA_HAS_EXPLICIT_TYPE: u64 = 1 << 6;
/// The last field of a load or store has this value if the access is volatile.
const VOLATILE: u64 = 1;
/// This flag of inline assembly is LLVM's `sideeffect`, which keeps the optimiser from removing the statement.
const HAS_SIDE_EFFECTS: u64 = 1;
const C_CALLING_CONVENTION: u64 = 0;
/// The first field of a function type that takes a fixed number of arguments.
const NOT_VARIADIC: u64 = 0;
/// The first field of a structure type whose members are aligned.
const NOT_PACKED: u64 = 0;
/// The first field of a `getelementptr` that promises nothing, not even `inbounds`.
const NO_GEP_FLAGS: u64 = 0;

/// A function body of one basic block, as it is being written.
struct BodyBuilder {
    body: Body,
    /// The number of arguments and results so far.
    locals: u64,
}

impl BodyBuilder {
    fn new(arguments: usize) -> Self {
        let mut builder = Self { body: Body::default(), locals: arguments as u64 };
        builder.add(FUNC_CODE_DECLAREBLOCKS, [Field::Plain(1)]);
        builder
    }

    fn add(&mut self, code: u64, fields: impl IntoIterator<Item = Field>) {
        let start = self.body.fields.len();
        self.body.fields.extend(fields);
        self.body.instructions.push(Instruction { code, fields: start..self.body.fields.len(), locals: self.locals });
    }

    /// Counts the result of the instruction that was added last, and returns it as an operand.
    fn result(&mut self) -> Field {
        self.locals += 1;
        local(self.locals - 1)
    }

    /// Adds a call, and returns its result if it has one.
    fn call(&mut self, callee: &Callee, arguments: impl IntoIterator<Item = Field>) -> Option<Field> {
        let plain = [callee.attributes, callee.flags | CALL_EXPLICIT_TYPE, callee.signature].map(Field::Plain);
        self.add(FUNC_CODE_INST_CALL, plain.into_iter().chain([callee.value]).chain(arguments));
        callee.gives_value.then(|| self.result())
    }

    /// Finishes the body with a terminator, such as `ret`.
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
    /// The list of the call's attributes, counted from 1, or 0 for none.
    attributes: u64,
    /// The call's flags, which include its calling convention.
    flags: u64,
}

/// An operand that is an argument or a result, counted from the first argument.
fn local(local_index: u64) -> Field {
    Field::Local(Form::Relative, local_index)
}

/// An operand that is the global or constant with this number in the slice.
fn constant(number: u64) -> Field {
    Field::Value(Form::Relative, number)
}

impl Slice<'_> {
    /// Adds a scaffold's functions. All globals that the slice takes from the module must have been added before.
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

    /// Adds a function that passes its own arguments on to `function`. It is `available_externally`, so no code is made
    /// from it.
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
        record.set(PARAMATTR, self.new_attribute_list(groups));
        self.add_scaffold_function(name.to_vec(), record, body.end(FUNC_CODE_INST_RET, result));
        Ok(())
    }

    /// Adds a function that reads and writes a byte of `variable`, and two kernels that take that function's address
    /// and call through a pointer.
    fn add_shared_memory_users(&mut self, variable: usize) -> Result<()> {
        let i8_type = self.new_type(TYPE_CODE_INTEGER, vec![u8::BITS.into()]);
        let i32_type = self.new_type(TYPE_CODE_INTEGER, vec![u32::BITS.into()]);
        let pointer = self.new_type(TYPE_CODE_OPAQUE_POINTER, vec![0]);

        let mut body = BodyBuilder::new(1);
        let start = constant(self.globals.number(variable, true)?);
        body.add(FUNC_CODE_INST_GEP, [Field::Plain(NO_GEP_FLAGS), Field::Plain(i8_type), start, local(0)]);
        let address = body.result();
        body.add(
            FUNC_CODE_INST_LOAD,
            [address, Field::Plain(i8_type), Field::Plain(BYTE_ALIGNED), Field::Plain(VOLATILE)],
        );
        let value = body.result();
        body.add(FUNC_CODE_INST_STORE, [address, value, Field::Plain(BYTE_ALIGNED), Field::Plain(VOLATILE)]);
        let signature = self.void_signature(&[i32_type]);
        let record = global::function_record(signature, C_CALLING_CONVENTION, Linkage::Internal);
        let user = self.add_scaffold_function(Vec::new(), record, body.end(FUNC_CODE_INST_RET, None));

        // With a second kernel, LLVM lays the variable out for the whole module and not for one kernel.
        for _ in 0..2 {
            let mut body = BodyBuilder::new(2);
            body.add(
                FUNC_CODE_INST_STORE,
                [local(0), constant(user), Field::Plain(BYTE_ALIGNED), Field::Plain(VOLATILE)],
            );
            let indirect_callee = Callee { value: local(0), signature, gives_value: false, attributes: 0, flags: 0 };
            body.call(&indirect_callee, [local(1)]);
            let kernel_signature = self.void_signature(&[pointer, i32_type]);
            let record = global::function_record(kernel_signature, AMDGPU_KERNEL, Linkage::Internal);
            self.add_scaffold_function(Vec::new(), record, body.end(FUNC_CODE_INST_RET, None));
        }
        Ok(())
    }

    /// Adds a function that calls each function in `calls`, as a tail call if its flag is set, and then has `assembly`.
    fn add_reporter(&mut self, calls: &[(usize, bool)], assembly: &str) -> Result<()> {
        let graph = self.graph;
        let mut body = BodyBuilder::new(0);
        // An indirect call counts the registers of every function in the module, so this one must keep nothing in any.
        let left_out = |name| attributes::string_pair(&format!("amdgpu-no-{name}"), "");
        let passes_nothing: Vec<u64> = IMPLICIT_ARGUMENTS.iter().flat_map(left_out).collect();
        for &(function, is_tail) in calls {
            let mut callee = self.callee_without_inlining(function, passes_nothing.clone())?;
            if is_tail {
                callee.flags |= CALL_TAIL;
            }
            let mut arguments = Vec::new();
            for &parameter in graph.types.signature(graph.module.globals[function].value_type)?.parameters {
                let type_id = self.type_number(parameter)?;
                arguments.push(constant(self.poison(type_id)));
            }
            // LLVM removes a call that has no effect, and then the function.
            if let Some(result) = body.call(&callee, arguments) {
                let pointer = self.new_type(TYPE_CODE_OPAQUE_POINTER, vec![0]);
                let nowhere = constant(self.poison(pointer));
                body.add(
                    FUNC_CODE_INST_STORE,
                    [nowhere, result, Field::Plain(FOUR_BYTE_ALIGNED), Field::Plain(VOLATILE)],
                );
            }
        }
        // A dollar sign would stand for an operand.
        self.add_assembly(&mut body, &assembly.replace('$', "$$"), &[], &[], &[]);
        let target = calls.first().map(|&(function, _)| self.target_attributes(function)).transpose()?;
        self.add_discarded_function(target.unwrap_or_default(), body.end(FUNC_CODE_INST_UNREACHABLE, None));
        Ok(())
    }

    /// Adds the list of attributes for a function's stand-in, and returns its number, counted from 1.
    pub(super) fn stand_in_attributes(&mut self, function: usize) -> Result<u64> {
        let mut groups = self.parameter_attribute_groups(function)?;
        let function_attributes = self.graph.function_attributes(function)?.concat();
        // A stand-in that is not naked would save the registers that it writes.
        groups.push(self.new_function_group(&[Naked, NoInline], function_attributes));
        Ok(self.new_attribute_list(groups))
    }

    /// A body that uses the stack and the registers that `stand_in` names, through empty statements of inline assembly.
    pub(super) fn stand_in_body(&mut self, arguments: usize, stand_in: &StandIn) -> Body {
        let i32_type = self.new_type(TYPE_CODE_INTEGER, vec![u32::BITS.into()]);
        let mut body = BodyBuilder::new(arguments);
        let mut inputs: Vec<AssemblyInput<'_>> = Vec::new();
        if let Some((size, register)) = &stand_in.array {
            let i8_type = self.new_type(TYPE_CODE_INTEGER, vec![u8::BITS.into()]);
            let array = self.new_type(TYPE_CODE_ARRAY, vec![*size, i8_type]);
            let count = Field::Value(Form::Absolute, self.small_integer(i32_type, 1));
            let alignment = Field::Plain(FOUR_BYTE_ALIGNED | ALLOCA_HAS_EXPLICIT_TYPE);
            let space = Field::Plain(PRIVATE_ADDRESS_SPACE);
            body.add(FUNC_CODE_INST_ALLOCA, [Field::Plain(array), Field::Plain(i32_type), count, alignment, space]);
            let type_id = self.new_type(TYPE_CODE_OPAQUE_POINTER, vec![PRIVATE_ADDRESS_SPACE]);
            inputs.push(AssemblyInput { register, type_id, value: body.result() });
            self.add_assembly(&mut body, "", &[], &inputs, &[]);
            inputs.clear();
        }
        // An undefined value takes no instruction to get into its register, which therefore is not written.
        let value = constant(self.poison(i32_type));
        inputs.extend(stand_in.read.iter().map(|register| AssemblyInput { register, type_id: i32_type, value }));
        self.add_assembly(&mut body, "", &[], &inputs, &[]);
        for written in stand_in.written.chunks(OUTPUTS_AT_ONCE) {
            self.add_assembly(&mut body, "", written, &[], &[]);
        }
        self.add_assembly(&mut body, "", &[], &[], &stand_in.clobbered);
        body.end(FUNC_CODE_INST_UNREACHABLE, None)
    }

    /// Adds a statement of inline assembly to `body`. Its `outputs` are 32-bit registers.
    fn add_assembly(
        &mut self,
        body: &mut BodyBuilder,
        text: &str,
        outputs: &[String],
        inputs: &[AssemblyInput<'_>],
        clobbers: &[String],
    ) {
        let i32_type = self.new_type(TYPE_CODE_INTEGER, vec![u32::BITS.into()]);
        let result = match outputs.len() {
            0 => self.new_type(TYPE_CODE_VOID, Vec::new()),
            1 => i32_type,
            count => self.new_type(TYPE_CODE_STRUCT_ANON, [vec![NOT_PACKED], vec![i32_type; count]].concat()),
        };
        let parameters = inputs.iter().map(|input| input.type_id);
        let signature =
            self.new_type(TYPE_CODE_FUNCTION, [NOT_VARIADIC, result].into_iter().chain(parameters).collect());

        let mut constraints: Vec<String> = outputs.iter().map(|register| format!("={{{register}}}")).collect();
        constraints.extend(inputs.iter().map(|input| format!("{{{}}}", input.register)));
        constraints.extend(clobbers.iter().map(|register| format!("~{{{register}}}")));
        let mut fields = vec![signature, HAS_SIDE_EFFECTS];
        for string in [text, &constraints.join(",")] {
            fields.push(string.len() as u64);
            fields.extend(string.bytes().map(u64::from));
        }
        let pointer = self.new_type(TYPE_CODE_OPAQUE_POINTER, vec![0]);
        let value = constant(self.new_constant(pointer, CST_CODE_INLINEASM, fields));
        let callee = Callee { value, signature, gives_value: !outputs.is_empty(), attributes: 0, flags: 0 };
        body.call(&callee, inputs.iter().map(|input| input.value));
    }

    /// Describes a call of one of the module's functions that has `noinline` and the `other_attributes`.
    fn callee_without_inlining(&mut self, function: usize, other_attributes: Vec<u64>) -> Result<Callee> {
        let global = &self.graph.module.globals[function];
        let mut groups = self.parameter_attribute_groups(function)?;
        groups.push(self.new_function_group(&[NoInline], other_attributes));
        Ok(Callee {
            value: constant(self.globals.number(function, false)?),
            signature: self.type_number(global.value_type)?,
            gives_value: self.graph.types.signature(global.value_type)?.gives_value,
            attributes: self.new_attribute_list(groups),
            flags: global.calling_convention << CALL_CCONV_SHIFT,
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
        let function_attributes = self.graph.function_attributes(function)?;
        Ok(function_attributes
            .into_iter()
            .filter(|attribute| attributes::has_string_key(attribute))
            .flatten()
            .copied()
            .collect())
    }

    /// Adds a group of attributes about a whole function, and returns its ID. `others` has the fields of further
    /// attributes.
    fn new_function_group(&mut self, added: &[FunctionAttribute], others: Vec<u64>) -> u64 {
        let fields = added.iter().flat_map(|attribute| attribute.fields()).chain(others);
        self.new_attribute_group([attributes::FUNCTION_INDEX].into_iter().chain(fields))
    }

    /// The number of the type of a function with these parameters and no result.
    fn void_signature(&mut self, parameters: &[u64]) -> u64 {
        let void = self.new_type(TYPE_CODE_VOID, Vec::new());
        self.new_type(TYPE_CODE_FUNCTION, [&[NOT_VARIADIC, void], parameters].concat())
    }

    /// Adds a naked function with no parameters to the section that never reaches the image.
    fn add_discarded_function(&mut self, other_attributes: Vec<u64>, body: Body) {
        let signature = self.void_signature(&[]);
        let mut record = global::function_record(signature, C_CALLING_CONVENTION, Linkage::External);
        let group = self.new_function_group(&[Naked, NoInline], other_attributes);
        record.set(PARAMATTR, self.new_attribute_list(vec![group]));
        self.set_section(&mut record, Scaffold::SECTION.as_bytes());
        self.add_unlisted_function(record, body);
    }
}

/// An input of inline assembly.
struct AssemblyInput<'r> {
    register: &'r str,
    type_id: u64,
    value: Field,
}
