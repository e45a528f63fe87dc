//! Lists that are kept for every function, and together make the peak of memory.

/// Gives a list's spare capacity back. `shrink_to_fit` does not: mimalloc keeps a block that is half full.
pub fn release<T>(list: &mut Vec<T>) {
    if list.len() < list.capacity() {
        let mut exact = Vec::with_capacity(list.len());
        exact.append(list);
        *list = exact;
    }
}
