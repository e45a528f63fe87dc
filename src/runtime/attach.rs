//! The code that maps a slab of the profile's file over the counters: at start-up, and in a child of `fork`.
//!
//! A slab is claimed with a lock on the open file. The mapping keeps that file open, so the lock lasts
//! exactly as long as the process counts there, however it ends, and no descriptor stays behind.

use super::assembler::{Assembler, Frame, Label};
use super::{MAP_PRIVATE_ANONYMOUS, PROT_READ_WRITE};
use crate::arch::micro::Micro::{
    self, Add, AddImmediate, Constant, Copy, Load, Multiply, ShiftLeft, ShiftRight, Store, Subtract,
};
use crate::arch::micro::Relation::{self, Equal, Less, NotEqual, NotLess};
use crate::arch::micro::{Size, Syscall};
use crate::arch::{Arch, Register, Registers};
use crate::profile::counts::{Header, MOST_SLABS};

const AT_FDCWD: i32 = -100;
const O_RDWR_CREAT: i32 = 0o102;
const O_CLOEXEC: i32 = 0o2000000;
const F_OFD_SETLK: i32 = 37;
const F_WRLCK: u64 = 1;
const MAP_SHARED: i32 = 0x1;
const MAP_FIXED: i32 = 0x10;
const EOPNOTSUPP: i32 = 95;
const RLIMIT_FSIZE: i32 = 1;
const PATH_MAX: i32 = 4096;
/// More than the kernel lets an environment hold by default.
const ENVIRONMENT_SIZE: i32 = 8 << 20;

/// Offsets in the runtime's private state.
mod state {
    /// The process that the slab belongs to: 0 before start-up, and -1 after a failure.
    pub const OWNER: u8 = 0;
    pub const WORD: u8 = 8;
    /// A `struct flock`.
    pub const LOCK: u8 = 16;
    pub const LOCK_START: u8 = LOCK + 8;
    pub const PATH_END: u8 = 48;
    pub const VARIABLE: i32 = 64;
    pub const ENVIRON: i32 = 96;
    pub const COMPLAINT_END: i32 = 128;
    /// A `struct rlimit`.
    pub const LIMITS: u8 = 160;
    pub const FILE_NAME: i32 = 192;
    pub const FOLDER: i32 = 512;
    /// The path follows the start of the complaint, so that one write prints both.
    pub const PATH: i32 = FOLDER + super::PATH_MAX + 64;
    pub const PATH_LIMIT: i32 = PATH + super::PATH_MAX;
    pub const SIZE: usize = PATH_LIMIT as usize + 128;
}

const COMPLAINT: &[u8] = b"hotlink: cannot write the profile ";
pub const LONGEST_FOLDER: usize = PATH_MAX as usize - 1;
pub const LONGEST_FILE_NAME: usize = 255;

pub fn initial_state(folder: &[u8], file_name: &[u8]) -> Vec<u8> {
    let mut bytes = vec![0; state::SIZE];
    let lock = [F_WRLCK, 0, 1, 0].map(u64::to_le_bytes);
    let contents: [(i32, &[u8]); 7] = [
        (state::LOCK.into(), lock.as_flattened()),
        (state::VARIABLE, b"HOTLINK_PROFILE_DIR="),
        (state::ENVIRON, b"/proc/self/environ"),
        (state::COMPLAINT_END, b"; running without it\n"),
        (state::FILE_NAME, &[b"/", file_name].concat()),
        (state::FOLDER, folder),
        (state::PATH - COMPLAINT.len() as i32, COMPLAINT),
    ];
    for (offset, content) in contents {
        bytes[offset as usize..][..content.len()].copy_from_slice(content);
    }
    bytes
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Occasion {
    /// At the entry point, with the environment on the stack.
    ProgramStart,
    /// In a constructor, to which only glibc passes the environment.
    LibraryStart,
    AfterFork,
}

/// The registers that the caller fills in before it runs [`Attach::code`].
#[derive(Clone, Copy)]
pub struct Attach {
    pub frame: Frame,
    pub state: Register,
    pub header: Register,
    pub slab: Register,
}

impl Attach {
    pub fn new(arch: &dyn Arch) -> Attach {
        let machine = arch.machine();
        let used: Registers = machine.arguments.into_iter().chain(machine.variables).collect();
        let [state, header, slab, ..] = machine.variables;
        Attach {
            frame: Frame::new(arch, used | machine.syscall_clobbers | machine.flags_keeper),
            state,
            header,
            slab,
        }
    }

    /// It runs where the ABI holds, at a function's entry or after a call, so the flags are dead.
    pub fn code(&self, arch: &dyn Arch, occasion: Occasion) -> Vec<u8> {
        let machine = arch.machine();
        let mut asm = Assembler::new(arch);
        let [failed, done] = [(); 2].map(|()| asm.label());
        let [.., first, second] = machine.variables;
        let mut code = Code { asm, at: *self, args: machine.arguments, first, second, failed, done };
        match occasion {
            Occasion::ProgramStart => code.find_folder_on_stack(machine.stack_pointer),
            Occasion::LibraryStart => code.find_folder_in_proc(),
            Occasion::AfterFork => code.stop_unless_child(),
        }
        code.open_file();
        code.set(second, Field(Header::FIRST_SLAB));
        code.check_size_limit();
        code.write_description();
        code.claim_slab();
        code.check_size_limit();
        code.map_slab();
        code.complain();
        code.asm.bind(done);
        code.asm.emit(self.frame.restore());
        code.asm.finish()
    }
}

struct Code<'a> {
    asm: Assembler<'a>,
    at: Attach,
    args: [Register; 6],
    /// Two registers that outlive system calls.
    first: Register,
    second: Register,
    failed: Label,
    done: Label,
}

#[derive(Clone, Copy)]
enum Arg {
    Number(i32),
    In(Register),
    /// The address of a part of the state.
    State(i32),
    /// A field of the file's header.
    Field(u8),
}

use Arg::{Field, In, Number, State};

fn load(to: Register, base: Register, offset: u8) -> Micro {
    Load { to, base, offset, size: Size::Word }
}

fn store(from: Register, base: Register, offset: u8) -> Micro {
    Store { from, base, offset, size: Size::Word }
}

fn load_byte(to: Register, base: Register) -> Micro {
    Load { to, base, offset: 0, size: Size::Byte }
}

fn store_byte(from: Register, base: Register) -> Micro {
    Store { from, base, offset: 0, size: Size::Byte }
}

impl Code<'_> {
    fn set(&mut self, to: Register, value: Arg) {
        match value {
            Number(number) => self.asm.emit([Constant(to, number)]),
            In(from) => self.asm.emit([Copy { to, from }]),
            State(offset) => self.asm.emit([Constant(to, offset), Add(to, self.at.state)]),
            Field(offset) => self.asm.emit([load(to, self.at.header, offset)]),
        }
    }

    /// Returns the register with the result. An argument may be in its own register, or in a variable.
    fn call(&mut self, call: Syscall, arguments: &[Arg]) -> Register {
        self.args.into_iter().zip(arguments).for_each(|(to, &value)| self.set(to, value));
        self.asm.emit([Micro::Syscall(call)]);
        self.args[0]
    }

    /// Changes the last argument register.
    fn jump_if(&mut self, left: Register, relation: Relation, right: Arg, to: Label) {
        self.set(self.args[5], right);
        self.asm.jump_if(left, relation, self.args[5], to);
    }

    /// If the variable at `args[0]` names the folder, points `first` at its value.
    fn match_variable(&mut self) {
        let [variable, text, name, expected, actual, _] = self.args;
        let [matched, end] = [(); 2].map(|()| self.asm.label());
        self.set(text, In(variable));
        self.set(name, State(state::VARIABLE));
        let compare = self.asm.label();
        self.asm.emit([load_byte(expected, name), load_byte(actual, text)]);
        self.jump_if(expected, Equal, Number(0), matched);
        self.asm.emit([AddImmediate(name, 1), AddImmediate(text, 1)]);
        self.asm.jump_if(expected, Equal, actual, compare);
        self.asm.jump(end);
        self.asm.bind(matched);
        self.asm.jump_if(expected, Equal, actual, end);
        self.set(self.first, In(text));
        self.asm.bind(end);
    }

    fn find_folder_on_stack(&mut self, stack_pointer: Register) {
        let (cursor, variable, end) = (self.second, self.args[0], self.asm.label());
        self.set(self.first, State(state::FOLDER));
        // The count of arguments, the arguments and a null pointer come before the variables.
        self.asm.emit([
            Copy { to: cursor, from: stack_pointer },
            AddImmediate(cursor, self.at.frame.size as i16),
        ]);
        self.asm.emit([
            load(variable, cursor, 0),
            ShiftLeft(variable, 3),
            Add(cursor, variable),
            AddImmediate(cursor, 16),
        ]);
        let next = self.asm.label();
        self.asm.emit([load(variable, cursor, 0), AddImmediate(cursor, 8)]);
        self.jump_if(variable, Equal, Number(0), end);
        self.match_variable();
        self.asm.jump(next);
        self.asm.bind(end);
        self.build_path();
    }

    fn find_folder_in_proc(&mut self) {
        let (file, buffer, byte) = (self.first, self.second, self.args[1]);
        let [has_read, end] = [(); 2].map(|()| self.asm.label());
        let size = Number(ENVIRONMENT_SIZE);
        let result = self.call(
            Syscall::Mmap,
            &[Number(0), size, Number(PROT_READ_WRITE), Number(MAP_PRIVATE_ANONYMOUS), Number(-1), Number(0)],
        );
        self.set(buffer, In(result));
        self.jump_if(buffer, Less, Number(0), self.done);
        let result =
            self.call(Syscall::Openat, &[Number(AT_FDCWD), State(state::ENVIRON), Number(O_CLOEXEC)]);
        self.set(file, In(result));
        self.jump_if(file, Less, Number(0), has_read);
        self.call(Syscall::Read, &[In(file), In(buffer), Number(ENVIRONMENT_SIZE - 2)]);
        self.call(Syscall::Close, &[In(file)]);
        self.asm.bind(has_read);

        let variable = self.args[0];
        self.set(self.first, State(state::FOLDER));
        self.set(variable, In(buffer));
        let next = self.asm.label();
        self.asm.emit([load_byte(byte, variable)]);
        self.jump_if(byte, Equal, Number(0), end);
        self.match_variable();
        let skip = self.asm.label();
        self.asm.emit([load_byte(byte, variable), AddImmediate(variable, 1)]);
        self.jump_if(byte, NotEqual, Number(0), skip);
        self.asm.jump(next);
        self.asm.bind(end);
        self.build_path();
        self.call(Syscall::Munmap, &[In(buffer), size]);
    }

    /// Makes the path absolute, from the folder at `first`: a child may be forked after a `chdir`.
    fn build_path(&mut self) {
        let [length, end, byte, ..] = self.args;
        let is_based = self.asm.label();
        self.call(Syscall::Getcwd, &[State(state::PATH), Number(PATH_MAX)]);
        self.set(end, State(state::PATH));
        self.asm.emit([load_byte(byte, self.first)]);
        self.jump_if(byte, Equal, Number(b'/'.into()), is_based);
        self.jump_if(length, Less, Number(1), is_based);
        self.asm.emit([
            Add(end, length),
            AddImmediate(end, -1),
            Constant(byte, b'/'.into()),
            store_byte(byte, end),
            AddImmediate(end, 1),
        ]);
        self.asm.bind(is_based);
        self.append(In(self.first), state::PATH_LIMIT);
        self.append(State(state::FILE_NAME), state::PATH_LIMIT);
        self.asm.emit([store(end, self.at.state, state::PATH_END)]);
    }

    /// Copies a string to `args[1]`, and advances that to its end. A path that is cut at the limit is too
    /// long to open.
    fn append(&mut self, text: Arg, limit: i32) {
        let [source, end, byte, ..] = self.args;
        let stop = self.asm.label();
        self.set(source, text);
        let next = self.asm.label();
        self.jump_if(end, NotLess, State(limit), stop);
        self.asm.emit([load_byte(byte, source), store_byte(byte, end)]);
        self.jump_if(byte, Equal, Number(0), stop);
        self.asm.emit([AddImmediate(source, 1), AddImmediate(end, 1)]);
        self.asm.jump(next);
        self.asm.bind(stop);
    }

    fn stop_unless_child(&mut self) {
        let (process, owner) = (self.call(Syscall::Getpid, &[]), self.args[1]);
        self.asm.emit([load(owner, self.at.state, state::OWNER)]);
        self.asm.jump_if(process, Equal, owner, self.done);
        self.jump_if(owner, Less, Number(1), self.done);
    }

    /// Creates the folders and the file, and leaves its descriptor in `first`.
    fn open_file(&mut self) {
        let (file, cursor, byte) = (self.first, self.second, self.args[0]);
        let [create, opened] = [(); 2].map(|()| self.asm.label());
        self.open();
        self.jump_if(file, NotLess, Number(0), opened);
        self.set(cursor, State(state::PATH));
        let next = self.asm.label();
        self.asm.emit([AddImmediate(cursor, 1), load_byte(byte, cursor)]);
        self.jump_if(byte, Equal, Number(0), create);
        self.jump_if(byte, NotEqual, Number(b'/'.into()), next);
        self.asm.emit([Constant(byte, 0), store_byte(byte, cursor)]);
        self.call(Syscall::Mkdirat, &[Number(AT_FDCWD), State(state::PATH), Number(0o777)]);
        self.asm.emit([Constant(byte, b'/'.into()), store_byte(byte, cursor)]);
        self.asm.jump(next);
        self.asm.bind(create);
        self.open();
        self.asm.bind(opened);
    }

    fn open(&mut self) {
        let result = self.call(
            Syscall::Openat,
            &[Number(AT_FDCWD), State(state::PATH), Number(O_RDWR_CREAT | O_CLOEXEC), Number(0o666)],
        );
        self.set(self.first, In(result));
    }

    /// Fails if the slab at offset `second` would end past the limit on a file's size, which kills.
    fn check_size_limit(&mut self) {
        let ([_, limit, end, ..], is_within) = (self.args, self.asm.label());
        let arguments = [Number(0), Number(RLIMIT_FSIZE), Number(0), State(state::LIMITS.into())];
        let result = self.call(Syscall::Prlimit, &arguments);
        self.jump_if(result, NotEqual, Number(0), is_within);
        self.asm.emit([load(limit, self.at.state, state::LIMITS)]);
        self.jump_if(limit, Less, Number(0), is_within);
        self.asm.emit([load(end, self.at.header, Header::SLAB_SIZE), Add(end, self.second)]);
        self.asm.jump_if(limit, Less, end, self.failed);
        self.asm.bind(is_within);
    }

    /// Processes that race here write the same bytes. The header goes last, so a kill leaves work for the
    /// next run and no damage.
    fn write_description(&mut self) {
        let (file, written, id) = (self.first, self.second, self.args[0]);
        let [write, is_written] = [(); 2].map(|()| self.asm.label());
        self.asm.emit([Constant(id, 0), store(id, self.at.state, state::WORD)]);
        self.call(
            Syscall::Pread,
            &[In(file), State(state::WORD.into()), Number(8), Number(Header::ID.into())],
        );
        self.asm.emit([load(id, self.at.state, state::WORD)]);
        self.jump_if(id, Equal, Field(Header::ID), is_written);
        self.jump_if(id, Equal, Number(0), write);
        // The name was chosen by hand, and the file is another build's.
        self.call(Syscall::Close, &[In(file)]);
        self.call(Syscall::Unlinkat, &[Number(AT_FDCWD), State(state::PATH), Number(0)]);
        self.open();

        self.asm.bind(write);
        self.set(written, Number(Header::SIZE as i32));
        let more = self.asm.label();
        let [_, source, len, ..] = self.args;
        self.asm.emit([Copy { to: source, from: self.at.header }, Add(source, written)]);
        self.asm.emit([load(len, self.at.header, Header::DESCRIPTION_END), Subtract(len, written)]);
        let result = self.call(Syscall::Pwrite, &[In(file), In(source), In(len), In(written)]);
        self.jump_if(result, Less, Number(1), self.failed);
        self.asm.emit([Add(written, result)]);
        self.jump_if(written, Less, Field(Header::DESCRIPTION_END), more);
        let result = self
            .call(Syscall::Pwrite, &[In(file), In(self.at.header), Number(Header::SIZE as i32), Number(0)]);
        self.jump_if(result, NotEqual, Number(Header::SIZE as i32), self.failed);
        self.asm.bind(is_written);
    }

    /// Leaves the offset of a slab in `second`. If all are taken, the process shares one.
    fn claim_slab(&mut self) {
        let (file, slab, claimed) = (self.first, self.second, self.asm.label());
        self.set(slab, Number(0));
        let next = self.asm.label();
        self.asm.emit([store(slab, self.at.state, state::LOCK_START)]);
        let result = self.call(Syscall::Fcntl, &[In(file), Number(F_OFD_SETLK), State(state::LOCK.into())]);
        self.jump_if(result, Equal, Number(0), claimed);
        self.asm.emit([AddImmediate(slab, 1)]);
        self.jump_if(slab, Less, Number(MOST_SLABS as i32), next);
        let (process, unused_bits) = (self.call(Syscall::Getpid, &[]), 64 - MOST_SLABS.ilog2() as u8);
        self.asm.emit([
            Copy { to: slab, from: process },
            ShiftLeft(slab, unused_bits),
            ShiftRight(slab, unused_bits),
        ]);
        self.asm.bind(claimed);
        let field = self.args[0];
        self.asm.emit([load(field, self.at.header, Header::SLAB_SIZE), Multiply(slab, field)]);
        self.asm.emit([load(field, self.at.header, Header::FIRST_SLAB), Add(slab, field)]);
    }

    /// Space is allocated first: on a full disk, a write to a sparse mapping would kill the program.
    fn map_slab(&mut self) {
        let (file, offset, size) = (self.first, self.second, Field(Header::SLAB_SIZE));
        let [has_space, mapped] = [(); 2].map(|()| self.asm.label());
        let result = self.call(Syscall::Fallocate, &[In(file), Number(0), In(offset), size]);
        self.jump_if(result, Equal, Number(0), has_space);
        self.jump_if(result, NotEqual, Number(-EOPNOTSUPP), self.failed);
        // The slab's last byte is spare.
        let last = self.args[3];
        self.asm.emit([
            load(last, self.at.header, Header::SLAB_SIZE),
            Add(last, offset),
            AddImmediate(last, -1),
        ]);
        let result =
            self.call(Syscall::Pwrite, &[In(file), State(state::SIZE as i32 - 1), Number(1), In(last)]);
        self.jump_if(result, NotEqual, Number(1), self.failed);

        self.asm.bind(has_space);
        let map = |flags, file, offset| {
            [In(self.at.slab), size, Number(PROT_READ_WRITE), Number(flags | MAP_FIXED), file, offset]
        };
        let (shared, private) =
            (map(MAP_SHARED, In(file), In(offset)), map(MAP_PRIVATE_ANONYMOUS, Number(-1), Number(0)));
        let result = self.call(Syscall::Mmap, &shared);
        self.asm.jump_if(result, Equal, self.at.slab, mapped);
        // A failed mapping may have removed the one before it.
        self.call(Syscall::Mmap, &private);
        self.asm.jump(self.failed);
        self.asm.bind(mapped);
        self.call(Syscall::Close, &[In(file)]);
        let process = self.call(Syscall::Getpid, &[]);
        self.asm.emit([store(process, self.at.state, state::OWNER)]);
        self.asm.jump(self.done);
    }

    fn complain(&mut self) {
        let [owner, end, len, ..] = self.args;
        let start = State(state::PATH - COMPLAINT.len() as i32);
        self.asm.bind(self.failed);
        self.call(Syscall::Close, &[In(self.first)]);
        self.asm.emit([
            Constant(owner, -1),
            store(owner, self.at.state, state::OWNER),
            load(end, self.at.state, state::PATH_END),
        ]);
        self.append(State(state::COMPLAINT_END), state::SIZE as i32 - 1);
        self.set(self.second, start);
        self.asm.emit([Copy { to: len, from: end }, Subtract(len, self.second)]);
        self.call(Syscall::Write, &[Number(2), start, In(len)]);
    }
}
