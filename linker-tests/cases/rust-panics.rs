// Rust's landing pads: panics pass through frames with destructors, trait objects and a thread,
// and all of the standard library that they need is input too.
// modes: pie static-pie shared
// cflags: -O
// ldflags: -Wl,--gc-sections,-S -Wl,-u,main
// moved: descend evaluate main
use std::hint::black_box;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

static DROPPED: AtomicU64 = AtomicU64::new(0);

struct Guard(u64);

impl Drop for Guard {
    fn drop(&mut self) {
        DROPPED.fetch_add(self.0, Relaxed);
    }
}

#[inline(never)]
fn evaluate(operation: u64, value: u64, table: &[u64]) -> u64 {
    match operation % 7 {
        0 => table[(value % 9) as usize],
        1 => 1000 / (value % 5),
        2 => format!("{value:x}").len() as u64,
        3 => value.rotate_left(7),
        4 if value % 11 == 0 => panic::panic_any(value),
        5 => black_box(value) * 3,
        _ => !value,
    }
}

#[inline(never)]
fn descend(depth: u64, leaf: &dyn Fn() -> u64) -> u64 {
    let _guard = Guard(depth);
    let trail = black_box(vec![depth; 3]);
    if depth == 0 { leaf() } else { descend(depth - 1, leaf).wrapping_add(trail[1]) }
}

#[unsafe(no_mangle)]
extern "C" fn main() -> i32 {
    panic::set_hook(Box::new(|_| {}));
    let (mut sum, mut caught) = (0u64, 0);
    for round in 0..500 {
        let leaf = || evaluate(round, round / 7, black_box(&[1, 2, 3, 4, 5, 6, 7, 8]));
        match panic::catch_unwind(AssertUnwindSafe(|| descend(4, &leaf))) {
            Ok(value) => sum = sum.wrapping_mul(31).wrapping_add(value),
            Err(_) => caught += 1,
        }
    }
    let joined = std::thread::spawn(|| descend(4, &|| panic!("in a thread"))).join();
    println!("{sum:016x} {caught}");
    i32::from(joined.is_ok() || caught != 30 || DROPPED.load(Relaxed) != 501 * 10)
}
