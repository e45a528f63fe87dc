//! A value from the image before the rewrite, with its counterpart from the image after it.

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Both<T> {
    pub old: T,
    pub new: T,
}

impl<T: Copy> Both<T> {
    pub fn same(value: T) -> Self {
        Both { old: value, new: value }
    }
}

impl<T> Both<T> {
    pub fn map<U>(self, mut change: impl FnMut(T) -> U) -> Both<U> {
        Both { old: change(self.old), new: change(self.new) }
    }

    pub fn differ(&self) -> bool
    where
        T: PartialEq,
    {
        self.old != self.new
    }
}

impl Both<u64> {
    pub fn plus(self, other: Both<u64>) -> Both<u64> {
        Both { old: self.old.wrapping_add(other.old), new: self.new.wrapping_add(other.new) }
    }
}
