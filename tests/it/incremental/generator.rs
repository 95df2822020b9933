//! Seeded C++ programs made of hazards, for the CPU device or a GPU.

use std::fmt::Write;

use fastrand::Rng;

use super::hazards::{ALIASES, ANYWHERE, Hazard, ON_A_GPU, ON_THE_CPU, PRELUDE};

const FIRST_UNITS: usize = 5;
pub const MOST_UNITS: usize = 8;
const FLAGS: [&str; 6] = ["-O0", "-O2", "-O2 -g", "-O3 -ffast-math", "-O1 -fno-rtti", "-Os -g"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Device {
    Cpu,
    Amd(&'static str),
    /// Its programs are linked and never run.
    Nvidia,
}

struct Piece {
    hazard: &'static Hazard,
    first_unit: usize,
    second_unit: usize,
    value: u32,
    calls: Option<usize>,
}

struct Unit {
    uses: Vec<usize>,
    flags: &'static str,
    /// The launch bound of its kernel on a GPU.
    threads: u32,
}

pub struct Program {
    device: Device,
    random: Rng,
    pieces: Vec<Piece>,
    units: Vec<Unit>,
    visibility: &'static str,
}

fn value(random: &mut Rng) -> u32 {
    random.u32(40..64)
}

impl Program {
    /// Each three seeds from a multiple of three on cover all hazards.
    pub fn new(device: Device, seed: usize) -> Self {
        let mut random = Rng::with_seed(seed as u64);
        let mut hazards: Vec<&Hazard> =
            ANYWHERE.iter().chain(if device == Device::Cpu { ON_THE_CPU } else { ON_A_GPU }).collect();
        if device != Device::Nvidia {
            hazards.push(&ALIASES);
        }
        Rng::with_seed(seed as u64 / 3).shuffle(&mut hazards);
        let piece = |(number, hazard): (usize, &&'static Hazard)| {
            let first_unit = random.usize(..FIRST_UNITS);
            let second_unit = (first_unit + random.usize(1..FIRST_UNITS)) % FIRST_UNITS;
            Piece { hazard, first_unit, second_unit, value: value(&mut random), calls: random.choice(0..number) }
        };
        let count = hazards.len().div_ceil(3);
        let pieces = hazards.iter().cycle().skip(seed % 3 * count).take(count).enumerate().map(piece).collect();
        let visibility = ["hidden", "default", "protected"][random.usize(..3)];
        // With any other, LTO drops CUDA's kernels.
        let visibility = if device == Device::Nvidia { "default" } else { visibility };
        let mut program = Self { device, random, pieces, units: Vec::new(), visibility };
        (0..FIRST_UNITS).for_each(|_| program.add_unit());
        // A hazard shows only between two users.
        for number in 0..count {
            let first = program.random.usize(..FIRST_UNITS);
            for unit in [first, (first + program.random.usize(1..FIRST_UNITS)) % FIRST_UNITS] {
                program.units[unit].uses.push(number);
            }
        }
        program
    }

    fn add_unit(&mut self) {
        let uses =
            if self.units.len() < FIRST_UNITS { Vec::new() } else { vec![self.random.usize(..self.pieces.len())] };
        let (flags, threads) = (FLAGS[self.random.usize(..FLAGS.len())], 64 << self.random.u32(..5));
        self.units.push(Unit { uses, flags, threads });
    }

    pub fn edit(&mut self) {
        let (piece, unit) = (self.random.usize(..self.pieces.len()), self.random.usize(..self.units.len()));
        // The value is also how many registers, and how much stack or shared memory, a function needs.
        self.pieces[piece].value = value(&mut self.random);
        match self.random.usize(..4) {
            0 => self.units[unit].flags = FLAGS[self.random.usize(..FLAGS.len())],
            1 => self.units[unit].uses.push(piece),
            2 => drop(self.units[unit].uses.pop()),
            _ if self.units.len() < MOST_UNITS => self.add_unit(),
            _ => self.units[unit].uses.reverse(),
        }
    }

    pub fn hide_symbols(&mut self) {
        self.visibility = "hidden";
    }

    pub fn remove_aliases(&mut self) {
        let with_aliases = self.pieces.iter_mut().filter(|piece| piece.hazard.first == ALIASES.first);
        with_aliases.for_each(|piece| piece.hazard = &ANYWHERE[0]);
    }

    pub fn lower_launch_bounds(&mut self) {
        self.units.iter_mut().for_each(|unit| unit.threads = unit.threads.min(256));
    }

    /// Each unit's source and compiler flags. Unit N defines `long runN(long)`.
    pub fn sources(&self) -> Vec<(String, String)> {
        let source = |(index, unit): (usize, &Unit)| {
            let (mut code, pieces) = (PRELUDE.to_owned(), self.pieces.iter().enumerate());
            let headers = pieces.clone().map(|(number, piece)| piece.fill(number, piece.hazard.header));
            let bodies = pieces.flat_map(|(number, piece)| {
                let places = [(piece.first_unit, piece.hazard.first), (piece.second_unit, piece.hazard.second)];
                places.into_iter().filter(|(unit, _)| *unit == index).map(move |(_, code)| piece.fill(number, code))
            });
            headers.chain(bodies).for_each(|piece| writeln!(code, "{piece}").unwrap());
            let uses: String = unit.uses.iter().map(|number| format!("r = r * 31 + use{number}(x++); ")).collect();
            writeln!(code, "static long work(long x) {{ long r = 0; {uses}return r * 31 + state; }}").unwrap();
            let flags =
                format!("{} -w -fwrapv -DFLAVOUR={index} -Xarch_device -fvisibility={}", unit.flags, self.visibility);
            (self.around(&code, index, unit.threads), flags)
        };
        self.units.iter().enumerate().map(source).collect()
    }

    /// Puts the code on the device, and adds a kernel that calls its `work`.
    fn around(&self, code: &str, index: usize, threads: u32) -> String {
        if self.device == Device::Cpu {
            return format!(
                "#pragma omp begin declare target\n{code}#pragma omp end declare target
                 extern \"C\" long run{index}(long x) {{\n#pragma omp target map(tofrom: x)\nx = work(x);\nreturn x; }}"
            );
        }
        let bound = match self.device {
            Device::Nvidia => format!("launch_bounds({threads})"),
            _ => format!("amdgpu_flat_work_group_size(1, {threads})"),
        };
        format!(
            "#if __HIP_DEVICE_COMPILE__ || __CUDA_ARCH__\n#pragma clang force_cuda_host_device begin\n{code}\
             #pragma clang force_cuda_host_device end\n#else\n__device__ long work(long);\n#endif
             __global__ __attribute__(({bound})) void k{index}(long *r, long x) {{ *r = work(x); }}
             extern \"C\" long *cell(), result();
             extern \"C\" long run{index}(long x) {{ k{index}<<<1, 1>>>(cell(), x); return result(); }}"
        )
    }
}

impl Piece {
    fn fill(&self, number: usize, code: &str) -> String {
        let call = self.calls.map_or("0".to_owned(), |earlier| format!("use{earlier}(x)"));
        code.replace('#', &call).replace('@', &number.to_string()).replace('$', &self.value.to_string())
    }
}
