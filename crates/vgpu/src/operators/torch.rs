//! The little of PyTorch's C++ that a kernel needs: its arguments, and the kernel below it.
//!
//! Tensors are read through PyTorch's stable C interface. The dispatcher has none, so the `repr(C)` types here
//! mirror the first fields of its own. [`Tags::of_sample`] checks them on a known call before any other is read.

use std::{
    ffi::CStr,
    mem::{self, MaybeUninit},
    ptr, slice,
    sync::LazyLock,
};

use crate::ledger::{Dimension, Strided};

/// `c10::IValue`.
#[repr(C)]
pub struct Value {
    payload: usize,
    tag: u32,
}

/// `std::vector<c10::IValue>`.
#[repr(C)]
pub struct Values {
    begin: *const Value,
    end: *const Value,
}

impl Values {
    pub fn all(&self) -> &[Value] {
        let length = (self.end.addr().wrapping_sub(self.begin.addr())) / size_of::<Value>();
        // SAFETY: only PyTorch makes one, and the elements lie between these two pointers.
        if length == 0 { &[] } else { unsafe { slice::from_raw_parts(self.begin, length) } }
    }
}

/// `c10::detail::ListImpl`.
#[repr(C)]
struct List {
    /// Its table of methods, and its counts of references.
    header: [usize; 2],
    items: Values,
}

/// `c10::OperatorHandle`, which starts with the address of its `OperatorEntry`.
#[repr(C)]
pub struct Operator(pub usize);

/// A boxed kernel: it takes its arguments off the end of the stack, leaves its results there, and may throw.
pub type Boxed = unsafe extern "C-unwind" fn(functor: usize, &Operator, keys: u64, stack: *mut Values);

/// `c10::KernelFunction`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Kernel {
    pub functor: usize,
    pub boxed: Option<Boxed>,
}

impl Kernel {
    /// Whether it calls a function in Python. If the layout above were wrong, none would seem to.
    pub fn is_pythons(&self) -> bool {
        let (address, mut found) = (self.boxed.map_or(ptr::null(), |it| it as _), MaybeUninit::uninit());
        // SAFETY: `dladdr` takes any address. If it succeeds it has filled `found`, whose name is a C string.
        unsafe {
            libc::dladdr(address, found.as_mut_ptr()) != 0
                && CStr::from_ptr(found.assume_init().dli_fname).to_bytes().ends_with(b"libtorch_python.so")
        }
    }
}

/// The address of an `at::Tensor`, which is what the C interface takes.
type TensorHandle = *const Value;
type Getter<T> = extern "C" fn(TensorHandle, &mut T) -> i32;

macro_rules! symbols {
    ($($field:ident: $kind:ty = $($name:literal)|+;)+) => {
        pub struct Torch { $($field: $kind),+ }

        /// It is `None` if this PyTorch lacks any of them. It must not be read before torch is loaded.
        pub static TORCH: LazyLock<Option<Torch>> = LazyLock::new(|| {
            // SAFETY: the names are C strings, and each symbol has the type that it is given here, which is as
            // wide as a pointer.
            unsafe {
                let library = libc::dlopen(c"libtorch_cpu.so".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
                let find = |name: &CStr| Some(libc::dlsym(library, name.as_ptr())).filter(|it| !it.is_null());
                Some(Torch { $($field: mem::transmute_copy(&None$(.or(find($name)))+?)),+ })
            }
        });
    };
}

symbols! {
    dispatcher: extern "C" fn() -> usize = c"_ZN3c1010Dispatcher13realSingletonEv";
    table_entry: extern "C" fn(usize, usize, u16) -> *mut Kernel =
        c"_ZNK3c104impl13OperatorEntry25computeDispatchTableEntryERKNS_10DispatcherENS_11DispatchKeyE";
    update_table: extern "C" fn(usize, usize, u16) =
        c"_ZN3c104impl13OperatorEntry14updateFallbackERKNS_10DispatcherENS_11DispatchKeyE";
    next_node: extern "C" fn() -> u64 = c"_ZN2at15sequence_number4peekEv";
    graph_task: extern "C" fn() -> i32 = c"_ZN5torch8autograd25get_current_graph_task_idEv";
    undefined: usize = c"_ZN3c1019UndefinedTensorImpl10_singletonE";
    rank: Getter<i64> = c"aoti_torch_get_dim";
    sizes: Getter<usize> = c"aoti_torch_get_sizes";
    strides: Getter<usize> = c"aoti_torch_get_strides";
    dtype: Getter<i32> = c"aoti_torch_get_dtype";
    device: Getter<i32> = c"aoti_torch_get_device_index";
    // The older one would copy a lazily cloned tensor.
    address: Getter<usize> = c"torch_get_const_data_ptr" | c"aoti_torch_get_data_ptr";
}

impl Torch {
    /// The operator's kernel at a dispatch key.
    pub fn kernel(&self, operator: &Operator, key: u16) -> Kernel {
        // SAFETY: PyTorch returns a reference to a kernel that is registered, or to its own for a missing one.
        unsafe { *(self.table_entry)(operator.0, (self.dispatcher)(), key) }
    }

    /// Has the dispatcher call `boxed` at this key, with the functor that it had.
    pub fn redirect(&self, operator: &Operator, key: u16, boxed: Boxed) {
        // SAFETY: as above. The registered kernel is not constant, and callers use only the table's copy of it.
        unsafe { (*(self.table_entry)(operator.0, (self.dispatcher)(), key)).boxed = Some(boxed) };
        (self.update_table)(operator.0, (self.dispatcher)(), key);
    }

    /// Autograd's number for the next operator, unless this thread is in a backward pass.
    pub fn next_node(&self) -> Option<u64> {
        ((self.graph_task)() < 0).then(|| (self.next_node)())
    }
}

#[derive(Clone, Copy)]
pub struct Tensor<'a> {
    torch: &'a Torch,
    value: &'a Value,
}

impl<'a> Tensor<'a> {
    fn get<T: Default>(self, getter: Getter<T>) -> T {
        let mut result = T::default();
        getter(self.value, &mut result);
        result
    }

    /// Its sizes, and its strides.
    pub fn layout(self) -> [&'a [i64]; 2] {
        let rank = self.get(self.torch.rank) as usize;
        [self.torch.sizes, self.torch.strides].map(|getter| match self.get(getter) {
            0 => &[],
            // SAFETY: the tensor has so many of each, and the value that holds it is borrowed.
            first => unsafe { slice::from_raw_parts(first as *const i64, rank) },
        })
    }

    pub fn dtype(self) -> i32 {
        self.get(self.torch.dtype)
    }

    /// Its card, or -1 on the CPU.
    pub fn device(self) -> i32 {
        self.get(self.torch.device)
    }

    pub fn address(self) -> usize {
        self.get(self.torch.address)
    }

    pub fn bytes(self) -> Strided {
        let (width, [sizes, strides]) = (width(self.dtype()), self.layout());
        let dimension =
            |(&size, &stride)| Dimension { count: size as usize, stride: stride as usize * width };
        Strided::new(self.address(), width, &Vec::from_iter(sizes.iter().zip(strides).map(dimension)))
    }
}

/// The bytes of an element of a `c10::ScalarType`, whose numbers never change. torch 2.6 has no call for it.
fn width(dtype: i32) -> usize {
    match dtype {
        2 | 5 | 15 | 22 | 27 => 2,
        3 | 6 | 8 | 14 | 28 => 4,
        4 | 7 | 9 | 29 => 8,
        10 => 16,
        _ => 1,
    }
}

pub enum Argument<'a> {
    Tensor(Tensor<'a>),
    /// Also a boolean, a dtype or a layout.
    Integer(i64),
    List(&'a [Value]),
    /// A float, a string, a generator or nothing, with a number for which of these it is.
    Other {
        kind: u32,
        is_zero: bool,
    },
}

/// How this version of PyTorch numbers the kinds of value.
pub struct Tags {
    torch: &'static Torch,
    tensor: u32,
    list: u32,
    boolean: u32,
    integer: u32,
}

impl Tags {
    /// Learns them from `sum(empty(0, 3, 5), [2, 1], True, dtype=float32)`, if it reads as that.
    pub fn of_sample(torch: &'static Torch, stack: &Values) -> Option<Self> {
        const FLOAT32: usize = 6;
        let size = stack.end.addr().wrapping_sub(stack.begin.addr());
        let [tensor, list, boolean, integer] = (size == 4 * size_of::<Value>()).then(|| stack.all())? else {
            return None;
        };
        let tags =
            Self { torch, tensor: tensor.tag, list: list.tag, boolean: boolean.tag, integer: integer.tag };
        let is_right = (boolean.payload, integer.payload) == (1, FLOAT32)
            && matches!(
                tags.read(list),
                Argument::List([Value { payload: 2, .. }, Value { payload: 1, .. }])
            )
            && matches!(tags.read(tensor), Argument::Tensor(tensor) if tensor.layout()[0] == [0, 3, 5]);
        is_right.then_some(tags)
    }

    pub fn read<'a>(&self, value: &'a Value) -> Argument<'a> {
        match value.tag {
            tag if tag == self.tensor && value.payload != self.torch.undefined => {
                Argument::Tensor(Tensor { torch: self.torch, value })
            }
            tag if tag == self.integer => Argument::Integer(value.payload as i64),
            tag if tag == self.boolean => Argument::Integer((value.payload as u8).into()),
            tag if tag == self.list => {
                // SAFETY: a value with this tag points to a list, and keeps it alive.
                Argument::List(unsafe { &*(value.payload as *const List) }.items.all())
            }
            kind => Argument::Other { kind, is_zero: value.payload == 0 },
        }
    }

    /// A tensor, or those of a list.
    pub fn tensors<'a>(&self, value: &'a Value) -> impl Iterator<Item = Tensor<'a>> {
        let items = if let Argument::List(items) = self.read(value) { items } else { slice::from_ref(value) };
        items
            .iter()
            .filter_map(|item| if let Argument::Tensor(it) = self.read(item) { Some(it) } else { None })
    }
}
