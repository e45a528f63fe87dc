//! Puts each counter into one item with the copy after it.
//!
//! Items take most of the memory while a program is instrumented, and one in four is a counter.

use super::body::Position;
use super::{Body, Content, Item, Part};
use crate::ir::RuntimeSymbol;

impl Body {
    /// Once items have their sizes.
    pub(super) fn fuse_counters(&mut self) {
        let mut is_named = vec![false; self.hot.items.len() + 1];
        let weighed = self.weights.iter_mut().map(|weight| &mut weight.position);
        let mut positions: Vec<&mut Position> = self.positions.iter_mut().chain(weighed).collect();
        positions.retain(|position| !position.is_cold);
        positions.iter().for_each(|position| is_named[position.item as usize] = true);
        let numbers = self.hot.fuse_counters(&is_named);
        positions.into_iter().for_each(|position| position.item = numbers[position.item as usize]);
    }
}

impl Part {
    /// Returns the new index of each item, and of the end.
    fn fuse_counters(&mut self, is_named: &[bool]) -> Vec<u32> {
        let (mut numbers, mut count) = (Vec::with_capacity(is_named.len()), 0usize);
        let mut frames = self.frames.iter_mut().peekable();
        for (index, &is_named) in is_named[..self.items.len()].iter().enumerate() {
            let item = self.items[index];
            let fused =
                self.items[..count].last().filter(|_| !is_named).and_then(|last| last.followed_by(&item));
            count += usize::from(fused.is_none());
            self.items[count - 1] = fused.unwrap_or(item);
            numbers.push(count as u32 - 1);
            while let Some(change) = frames.next_if(|change| change.item as usize == index) {
                change.item = count as u32 - 1;
                change.offset += fused.map_or(0, |fused| fused.counter_size() as u16);
            }
        }
        self.items.truncate(count);
        numbers.push(count as u32);
        numbers
    }
}

impl Item {
    fn followed_by(&self, copy: &Item) -> Option<Item> {
        let (Content::Micro(micro, Some(RuntimeSymbol::Counter(counter))), Content::Copy) =
            (self.content, copy.content)
        else {
            return None;
        };
        let size =
            u16::try_from(self.size + copy.size).ok().filter(|_| self.origin == copy.origin.as_new())?;
        Some(Item {
            offset: self.offset,
            size: size.into(),
            content: Content::Counted(micro, counter),
            ..*copy
        })
    }

    /// How many of its bytes are those of the counter in [`Content::Counted`].
    pub fn counter_size(&self) -> u32 {
        if matches!(self.content, Content::Counted(..)) { self.size - u32::from(self.origin.len) } else { 0 }
    }
}
