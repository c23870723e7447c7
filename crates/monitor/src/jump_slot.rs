//! Redirects the calls that one loaded library makes to a function of another.
//!
//! Such a call goes through a slot that the loader fills with the function's address.

use std::{
    ffi::{CStr, CString, c_void},
    fs, io,
    os::unix::ffi::OsStrExt,
    path::Path,
    ptr,
    sync::atomic::{AtomicUsize, Ordering},
};

use goblin::elf::{Elf, program_header::PT_GNU_RELRO};

pub struct Library {
    handle: *mut c_void,
    file: Vec<u8>,
}

impl Library {
    /// Fails unless the library is loaded already. It then stays loaded.
    pub fn find(path: &Path) -> io::Result<Self> {
        let name = CString::new(path.as_os_str().as_bytes())?;
        // SAFETY: `name` is a C string, and with `RTLD_NOLOAD` no code is run.
        let handle = unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) };
        if handle.is_null() {
            return Err(io::Error::other(format!("{} is not loaded", path.display())));
        }
        Ok(Self { handle, file: fs::read(path)? })
    }

    /// The function that the loader gives this library under a name: a preloaded one comes first.
    pub fn resolve(&self, name: &CStr) -> Option<usize> {
        // SAFETY: `name` is a C string, and both handles are valid.
        let found =
            [libc::RTLD_DEFAULT, self.handle].map(|scope| unsafe { libc::dlsym(scope, name.as_ptr()) });
        found.into_iter().find(|address| !address.is_null()).map(|address| address as usize)
    }

    /// # Safety
    /// `replacement` must be a function with the signature of `name`, and must never be unloaded.
    pub unsafe fn redirect(&self, name: &CStr, replacement: usize) -> io::Result<()> {
        let elf = Elf::parse(&self.file).map_err(io::Error::other)?;
        let name_of = |index| elf.dynstrtab.get_at(elf.dynsyms.get(index)?.st_name);
        let mut relocations = elf.pltrelocs.iter().chain(elf.dynrelas.iter());
        let slot = relocations
            .find(|slot| name_of(slot.r_sym).is_some_and(|found| found.as_bytes() == name.to_bytes()));
        let offset =
            slot.ok_or(io::Error::other("the library does not call the function"))?.r_offset as usize;
        let sealed = elf.program_headers.iter().find(|header| header.p_type == PT_GNU_RELRO);

        // SAFETY: the handle is valid, and a `link_map` begins with the address that the library was loaded
        // at. The offset is from that library's own file, so it names an aligned pointer in its data, which
        // is made writable first. Other threads see either the old function or the new one.
        unsafe {
            let mut link_map: *const usize = ptr::null();
            check(libc::dlinfo(self.handle, libc::RTLD_DI_LINKMAP, (&raw mut link_map).cast()))?;
            let (address, page_size) = (*link_map + offset, libc::sysconf(libc::_SC_PAGESIZE) as usize);
            let protect =
                |access| check(libc::mprotect((address / page_size * page_size) as _, page_size, access));
            protect(libc::PROT_READ | libc::PROT_WRITE)?;
            AtomicUsize::from_ptr(address as *mut usize).store(replacement, Ordering::Release);
            // The loader seals only the pages that lie wholly before the end of this range.
            let sealed = sealed
                .map(|header| header.vm_range())
                .map(|range| range.start..range.end / page_size * page_size);
            if sealed.is_some_and(|range| range.contains(&offset)) {
                protect(libc::PROT_READ)
            } else {
                Ok(())
            }
        }
    }
}

fn check(status: libc::c_int) -> io::Result<()> {
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}
