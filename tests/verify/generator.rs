//! Writes a random C++ program that prints a hash of the path it took.
//!
//! A function is a list of labelled blocks that jump to each other at random. Every block spends fuel, so the
//! program ends, and mixes in a constant of its own, so no two blocks do the same.

use std::fmt::Write;

/// SplitMix64, so that a seed means the same program for ever.
pub struct Random(pub u64);

impl Random {
    pub fn below(&mut self, limit: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        (mixed ^ mixed >> 31) as usize % limit
    }

    pub fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())].clone()
    }
}

pub const FUNCTIONS: usize = 12;

/// How far the branches of the three ISAs reach, in bytes.
pub const REACHES: [usize; 6] = [128, 256, 2 << 10, 4 << 10, 32 << 10, 1 << 20];

/// New code lies above `.bss`, so these put it at the edge of a jump's reach from the old code, and beyond.
pub const GAPS: [usize; 5] = [64 << 10, 1 << 20, 2 << 20, 128 << 20, 160 << 20];

const PRELUDE: &str = r#"
extern "C" int printf(const char *, ...);
extern "C" [[noreturn]] void abort();
typedef unsigned long word;
typedef word function(word, word);
struct Error { word code; };
struct Other { word code; };
long fuel;
word trace;
thread_local word local;
struct Guard { word value; ~Guard() { trace = trace * 31 + value; } };
[[gnu::cold, gnu::noinline]] word rarely(word h) { trace += h; return h >> 3; }
[[gnu::noinline]] word horner(word *p, int n) { word h = 0; while (n--) h = h * 3 + *p++; return h; }
[[noreturn, gnu::noinline]] void fail(word h) { throw Other{h}; }
#if __x86_64__
#define STEP1 "lea 1(%0), %0\n"
#elif __aarch64__
#define STEP1 "add %0, %0, 1\n"
#else
#define STEP1 "addi %0, %0, 99\n"
#endif
"#;

pub struct Generator {
    random: Random,
    /// The longest reach that a stretch of straight code may straddle.
    reach: usize,
    text: String,
}

pub fn program(seed: u64, reach: usize, gap: usize) -> String {
    let mut generator = Generator { random: Random(seed), reach, text: PRELUDE.into() };
    generator.program(gap).expect("a string takes any text");
    generator.text
}

impl Generator {
    fn program(&mut self, gap: usize) -> std::fmt::Result {
        // Compilers judge the size of inline assembly by its lines, so `.rept` would mislead them.
        for half in (0..18).map(|power| 1 << power) {
            writeln!(self.text, "#define STEP{} STEP{half} STEP{half}", 2 * half)?;
        }
        let names = (0..FUNCTIONS).map(|index| format!("f{index}")).collect::<Vec<_>>().join(", ");
        writeln!(self.text, "extern \"C\" {{ [[gnu::noinline]] function {names}; }}")?;
        writeln!(self.text, "function *functions[] = {{{names}}};")?;
        writeln!(self.text, "char gap[{}];", gap - self.random.below(64 << 10))?;
        (0..FUNCTIONS).try_for_each(|index| self.function(index))?;
        writeln!(
            self.text,
            r#"extern "C" [[gnu::noinline]] word run(word h) {{
                for (word round = 0; round < 600; round++) {{
                    fuel = 60;
                    try {{ h = functions[round % {FUNCTIONS}](h, round * 0x9e3779b97f4a7c15); }}
                    catch (Error error) {{ h += error.code; }}
                    catch (...) {{ h++; }}
                }}
                return h;
            }}
            int main() {{ word h = run(gap[0]); printf("%lx %lx %lx\n", h, trace, local); }}"#
        )
    }

    fn function(&mut self, index: usize) -> std::fmt::Result {
        let blocks = 1 + self.random.below(24);
        writeln!(self.text, "word f{index}(word h, word k) {{")?;
        // Some functions are too small for a stub, or have no frame.
        if self.random.below(6) == 0 {
            let callee = self.random.below(FUNCTIONS);
            let bodies =
                ["h".into(), "h * 3 + k".into(), format!("fuel-- > 0 && h & 4 ? f{callee}(k, h) : h + 1")];
            return writeln!(self.text, "return {}; }}", self.random.pick(&bodies));
        }
        if self.random.below(3) == 0 {
            return self.fast_path();
        }
        let has_computed_goto = self.random.below(4) == 0;
        for block in 0..blocks {
            writeln!(
                self.text,
                "b{block}: {{ h = (h ^ h >> 29) * 0x2545f491 + {};",
                self.random.below(1 << 20)
            )?;
            writeln!(self.text, "if (fuel-- <= 0) return h;")?;
            for _ in 0..self.random.below(3) {
                let statement = self.statement();
                writeln!(self.text, "{statement}")?;
            }
            let exit = self.exit(blocks, has_computed_goto);
            writeln!(self.text, "{exit} }}")?;
        }
        writeln!(self.text, "return h ^ k; }}")
    }

    /// The rest of a function that keeps several values across its calls, but mostly makes none. Nothing takes the address
    /// of its twin, which can therefore be inlined.
    fn fast_path(&mut self) -> std::fmt::Result {
        let values = 1 + self.random.below(7);
        writeln!(self.text, "auto twin = [](word h, word k) __attribute__((noinline)) {{")?;
        for value in 0..values {
            let start = ["h".into(), "k".into(), format!("h * {} + k", 2 * value + 3), "trace".into()];
            writeln!(self.text, "word v{value} = {};", self.random.pick(&start))?;
        }
        for _ in 0..1 + self.random.below(5) {
            let (condition, callee) = (self.condition(), self.random.below(FUNCTIONS));
            let [one, other] = [0; 2].map(|_| format!("v{}", self.random.below(values)));
            let rare = format!("(h >> {} & 7) == 0 && fuel-- > 0", self.random.below(60));
            let statements = [
                format!("if ({rare}) {one} += f{callee}({other}, h);"),
                format!("if ({rare}) {one} ^= rarely({other});"),
                format!("if ({rare}) return f{callee}({one}, {other});"),
                format!("if ({condition}) return {one} - {other};"),
                format!("if ({condition}) {one} = {other} + (unsigned char)k; else {other} = (int){one};"),
                format!("for (word n = {one} & 3; n; n--) {other} = {other} * 5 + n;"),
                format!("{{ volatile word pair[2] = {{{one}, k}}; {other} += pair[h & 1]; }}"),
                format!("{{ word row[40] = {{}}; row[{one} & 31] = k; {other} += row[h & 31]; }}"),
                format!("{{ word pair[] = {{{one}, k}}; {other} += horner(pair, 1 + (h & 1)); }}"),
            ];
            writeln!(self.text, "{}", self.random.pick(&statements))?;
        }
        let sum: String = (0..values).map(|value| format!(" + (v{value} >> {value})")).collect();
        writeln!(
            self.text,
            "return k{sum}; }};\nword first = twin(h, k); return first ^ twin(k + first, h); }}"
        )
    }

    fn condition(&mut self) -> String {
        let (bit, limit) = (self.random.below(64), self.random.below(16));
        self.random.pick(&[
            format!("h >> {bit} & 1"),
            format!("(h >> 9 & 15) < {limit}"),
            format!("__builtin_expect((h >> 7 & 15) == {limit}, 0)"),
            "(long)h < (long)k".into(),
            "h >= k".into(),
            "!(h >> 62)".into(),
            "(double)(h & 1023) > 511.25".into(),
        ])
    }

    fn statement(&mut self) -> String {
        let (callee, condition) = (self.random.below(FUNCTIONS), self.condition());
        let call =
            self.random.pick(&[format!("f{callee}(h, k)"), format!("functions[h % {FUNCTIONS}](k, h)")]);
        match self.random.below(14) {
            0 | 1 => format!("k += {call};"),
            2 => format!("try {{ k ^= {call}; }} catch (Error error) {{ k += error.code; }}"),
            3 => format!("try {{ Guard guard{{k}}; h += {call}; }} catch (Other) {{ if ({condition}) throw; }}"),
            4 => format!("{{ Guard guard{{h}}; k -= {call}; }}"),
            5 => format!("if ((h >> 20 & 15) == 0) {}", self.random.pick(&["throw Error{k};", "fail(h);"])),
            6 => format!("if ({condition}) k += rarely(h);"),
            7 => format!("k += functions[h % {FUNCTIONS}] == f{callee};"),
            8 => "local += h; if (fuel > 1000) abort();".into(),
            9 => "{ volatile char *buffer = (char *)__builtin_alloca(h % 64 + 1); *buffer = k; k += *buffer & 127; }".into(),
            _ => format!("if ({condition}) {}", self.stretch()),
        }
    }

    /// Straight code that is about as long as some branch reaches. Each step takes four bytes.
    fn stretch(&mut self) -> String {
        let reach = self.random.pick(&REACHES).min(self.reach);
        // One very long stretch is enough, and takes a while to compile.
        if reach > 4 << 10 {
            self.reach = reach / 8;
        }
        let steps = reach / 4 + 8 - self.random.below(32);
        let parts: String =
            (0..19).filter(|bit| steps >> bit & 1 == 1).map(|bit| format!("STEP{} ", 1 << bit)).collect();
        format!("asm volatile({parts} : \"+r\"(k));")
    }

    fn exit(&mut self, blocks: usize, has_computed_goto: bool) -> String {
        let (condition, callee) = (self.condition(), self.random.below(FUNCTIONS));
        let (kind, cases) = (self.random.below(12), self.random.pick(&[4, 7, 16, 40]));
        let mut label = || format!("b{}", self.random.below(blocks));
        match kind {
            0 => format!("if ({condition}) return f{callee}(h, k);"),
            1 => format!("if ({condition}) return functions[k % {FUNCTIONS}](h, k);"),
            2 => format!("if ({condition}) return h + k;"),
            3..=5 => {
                let arms: String = (0..cases)
                    .map(|case| format!("case {case}: k += {}; goto {}; ", case * case, label()))
                    .collect();
                format!("switch (h >> 11 & 63) {{ {arms}}}")
            }
            6 if has_computed_goto => {
                let labels: String = (0..4).map(|_| format!("&&{}, ", label())).collect();
                format!(
                    "static void *const labels[] = {{{labels}}}; if ({condition}) goto *labels[h >> 5 & 3];"
                )
            }
            7 if has_computed_goto => {
                let distances: String =
                    (0..4).map(|_| format!("int((char *)&&{} - (char *)&&b0), ", label())).collect();
                format!(
                    "static const int table[] = {{{distances}}}; if ({condition}) goto *((char *)&&b0 + table[h >> 5 & 3]);"
                )
            }
            8 => String::new(),
            _ => format!("if ({condition}) goto {};", label()),
        }
    }
}
