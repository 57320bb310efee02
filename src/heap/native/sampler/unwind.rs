//! Walking the stack by the tables that C++ exceptions use, so no frame pointers are needed.
//!
//! The system's unwinder interprets those anew at every frame, and may lock and allocate. Here that is done once for
//! each return address. A walk ends at code without tables, such as a JIT's, and at the rare frames that take more
//! than an offset to describe, such as a signal's.

use gimli::{
    BaseAddresses, CfaRule, EhFrame, EhFrameHdr, NativeEndian, Register, RegisterRule, UnwindContext,
    UnwindContextStorage, UnwindSection, UnwindTableRow,
};

use super::book::{Code, mix};
use crate::os::objects::Object;
use crate::os::{ADDRESS_LIMIT, Addr, Extent};

/// DWARF's numbers for the stack pointer and the frame pointer.
const POINTERS: [Register; 2] =
    if cfg!(target_arch = "aarch64") { [Register(31), Register(29)] } else { [Register(7), Register(6)] };

/// A file's build ID lies within so many bytes of its start.
const HEADERS: usize = 1 << 10;

/// How to get from a frame to its caller's. The frame's *top* is the caller's stack pointer.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Rule {
    /// The top is one of [`POINTERS`], and so many bytes more.
    base: u32,
    top: i32,
    /// Where it is saved, from the top. Zero ends the walk.
    return_address: i32,
    /// The same, or zero if the register still holds the caller's.
    frame_pointer: i32,
}

/// Writes the calling thread's frames, the innermost first, and says how many.
#[inline(never)]
pub fn walk(code: &mut Code, stack: &mut [u32]) -> usize {
    let (mut resumes_at, mut pointers) = here();
    let (mut objects, mut callee) = (Objects::default(), 0);
    for (depth, slot) in stack.iter_mut().enumerate() {
        // Inside the call, which may be its function's last instruction. Arm may have signed the upper bits.
        let call = Addr(resumes_at.wrapping_sub(1) % ADDRESS_LIMIT);
        // SAFETY: code that this thread will return to is loaded.
        let Some(object) = (unsafe { objects.at(call) }) else { return depth };
        let find_rule = || rule_at(call, &object.loaded).unwrap_or_default();
        let Some((frame, rule)) = code.caller_of(callee, object, call, find_rule) else { return depth };
        (*slot, callee) = (frame, frame);
        // SAFETY: it is the rule for the frame that these point to.
        let Some(caller) = (unsafe { rule.follow(pointers) }) else { return depth + 1 };
        (resumes_at, pointers) = caller;
    }
    stack.len()
}

/// The address of the next instruction, and the [`POINTERS`].
#[inline(always)]
fn here() -> (usize, [usize; 2]) {
    #[allow(unused_assignments, unused_mut, reason = "on other processors nothing is sampled")]
    let [mut next, mut stack, mut frame] = [0; 3];
    // SAFETY: it only copies registers, and the frame pointer before any other could replace it.
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    unsafe {
        std::arch::asm!(
            #[cfg(target_arch = "x86_64")]
            "mov {frame}, rbp\nmov {stack}, rsp\nlea {next}, [rip]",
            #[cfg(target_arch = "aarch64")]
            "mov {frame}, x29\nmov {stack}, sp\nadr {next}, .",
            frame = out(reg) frame,
            stack = out(reg) stack,
            next = out(reg) next,
            options(nomem, nostack, preserves_flags),
        );
    }
    (next, [stack, frame])
}

impl Rule {
    /// The caller's return address and pointers.
    ///
    /// # Safety
    ///
    /// It describes a live frame of this thread, which has these pointers.
    #[inline]
    unsafe fn follow(self, pointers @ [stack, frame]: [usize; 2]) -> Option<(usize, [usize; 2])> {
        let top = pointers.get(self.base as usize)?.checked_add_signed(self.top as isize)?;
        let saved = |offset: i32| {
            let slot = top.checked_add_signed(offset as isize).filter(|slot| (stack..top).contains(slot))?;
            // SAFETY: the caller's contract; it is within the frame.
            Some(unsafe { Addr(slot).as_ptr::<usize>().read_unaligned() })
        };
        let frame = if self.frame_pointer == 0 { frame } else { saved(self.frame_pointer)? };
        Some((saved(self.return_address)?, [top, frame]))
    }
}

#[derive(Clone, Copy)]
pub struct Identified<'a> {
    pub loaded: Object<'a>,
    /// It tells the file from any other, even from one that was at the same address before a `dlclose`.
    pub fingerprint: u64,
}

/// Those that a walk has met, the newest first. Stacks go back and forth between a few.
#[derive(Default)]
struct Objects<'a>([Option<Identified<'a>>; 8]);

impl<'a> Objects<'a> {
    /// # Safety
    ///
    /// What is at `code` stays loaded for `'a`.
    #[inline]
    unsafe fn at(&mut self, code: Addr) -> Option<&Identified<'a>> {
        let has_it = |known: Identified<'_>| known.loaded.extent.covers(Extent::new(code, 1));
        if let Some(index) = self.0.iter().position(|known| known.is_some_and(has_it)) {
            return self.0[index].as_ref();
        }
        // SAFETY: the caller's contract. An object starts with a segment that is never written.
        let (loaded, headers) = unsafe {
            let loaded = Object::at(code)?;
            (loaded, bytes(Extent::new(loaded.extent.start, loaded.extent.len().min(HEADERS))))
        };
        let sum =
            headers.as_chunks().0.iter().fold(0, |sum, &word| u64::from_ne_bytes(word).wrapping_add(sum));
        let (words, rest) = loaded.name.as_chunks();
        let name =
            words.iter().map(|&word| u64::from_ne_bytes(word)).chain(rest.iter().map(|&byte| byte.into()));
        self.0.copy_within(..7, 1);
        Some(
            self.0[0]
                .insert(Identified { loaded, fingerprint: name.fold(mix(sum), |sum, word| mix(sum ^ word)) }),
        )
    }
}

/// # Safety
///
/// They are readable, and nobody writes them for `'a`.
unsafe fn bytes<'a>(extent: Extent) -> &'a [u8] {
    // SAFETY: the same contract.
    unsafe { std::slice::from_raw_parts(extent.start.as_ptr(), extent.len()) }
}

/// Room for the saved registers of any ordinary function, on the stack.
struct Storage;

impl UnwindContextStorage<usize> for Storage {
    type Rules = [(Register, RegisterRule<usize>); 24];
    type Stack = [UnwindTableRow<usize, Self>; 3];
}

#[cold]
#[inline(never)]
fn rule_at(call: Addr, object: &Object<'_>) -> Option<Rule> {
    /// The version and encodings that every linker writes. A word, the count and two words for each function follow.
    const INDEX: u32 = u32::from_ne_bytes([1, 0x1b, 0x03, 0x3b]);

    let start = Some(object.unwind_index).filter(|start| start.0 != 0)?;
    let address = |pointer: gimli::Pointer| Some(Addr(pointer.direct().ok()? as usize));
    let bases = BaseAddresses::default().set_eh_frame_hdr(start.0 as u64);
    // SAFETY: these are the constant tables of a loaded object, as far as they say that they reach.
    let (tables, entry) = unsafe {
        let word = |at: Addr| at.as_ptr::<u32>().read_unaligned();
        let len = (word(start) == INDEX).then(|| 12 + 8 * word(start + 8) as usize)?;
        let index = EhFrameHdr::new(bytes(Extent::new(start, len)), NativeEndian).parse(&bases, 8).ok()?;
        let entry = address(index.table()?.lookup(call.0 as u64, &bases).ok()?)?;
        // The part that it shares with other entries comes before it.
        (bytes(Extent::between(address(index.eh_frame_ptr())?, entry + 4 + word(entry) as usize)), entry)
    };
    let (offset, bases) =
        (entry.0.checked_sub(tables.as_ptr().addr())?, bases.set_eh_frame(tables.as_ptr().addr() as u64));
    let mut tables = EhFrame::new(tables, NativeEndian);
    if cfg!(target_arch = "aarch64") {
        tables.set_vendor(gimli::Vendor::AArch64);
    }
    let entry = tables.fde_from_offset(&bases, offset.into(), EhFrame::cie_from_offset).ok()?;
    let mut context = UnwindContext::<usize, Storage>::new_in();
    let row = entry.unwind_info_for_address(&tables, &bases, &mut context, call.0 as u64).ok()?;

    let &CfaRule::RegisterAndOffset { register, offset } = row.cfa() else { return None };
    let slot = |register| match row.register(register) {
        None | Some(RegisterRule::SameValue) => Some(0),
        Some(RegisterRule::Offset(offset)) => offset.try_into().ok(),
        Some(_) => None,
    };
    Some(Rule {
        base: POINTERS.iter().position(|&pointer| pointer == register)? as u32,
        top: offset.try_into().ok()?,
        return_address: slot(entry.cie().return_address_register())?,
        frame_pointer: slot(POINTERS[1])?,
    })
}
