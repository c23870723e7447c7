//! vramscope's environment variables. Every process of a run inherits them.

macro_rules! variables {
    ($($(#[$doc:meta])* $name:ident;)*) => {
        $($(#[$doc])* pub const $name: &str = concat!("VRAMSCOPE_", stringify!($name));)*
        pub const ALL: &[&str] = &[$($name),*];
    };
}

variables! {
    /// The id of the virtual card. It is set in a dry run and only then, which users may rely on.
    GPU;
    /// The virtual card, as a card file describes it.
    CARD;
    /// The capacity of each virtual card, in bytes.
    CAPACITY;
    /// How many virtual cards there are.
    COUNT;
    /// `true` if the virtual cards grant more memory than they have.
    UNLIMITED;
    /// How the cards of a large job are joined, as JSON.
    CLUSTER;
    /// `--world-size`: the size of the job that this one rank stands for.
    WORLD_SIZE;
    /// For `gate`: the working tree and its copy at another commit, as JSON.
    OTHER_COMMIT;
    /// Which rank of that job to be.
    RANK;
    /// Which of the job's machines that rank is on. Each has cards of its own. The agent sets this.
    MACHINE;
    /// For a rank that another has started: the name of their job.
    JOB;
    /// Set once a process has joined that job, so that its children are not taken for other ranks.
    JOINED;
    /// Set once the program has turned out to be an inference server, for its engine to see.
    SERVER;

    /// Set in a run on real cards, whose driver the probe then reads.
    REAL_CARDS;

    /// The run's scratch folder, which every guard lets the program write to.
    SCRATCH;
    /// The name of the file guard, if there is one.
    GUARD;
    /// The folder with the `sitecustomize` that starts the agent.
    AGENT;
    /// The folder in which each process keeps its record.
    RECORD;
    /// `--snapshot`: the folder in which each process saves one.
    SNAPSHOTS;
    /// The network's folder, if the network is closed. Processes leave notes there for the guard.
    NETWORK;
    /// Set under `--offline`.
    OFFLINE;
    /// A JSON object: for each download cache, the link in the scratch folder that leads to its inbox.
    INBOXES;
    /// `--no-weights`: the scratch folder that takes the place of the Hub's cache.
    NO_WEIGHTS;
    /// The cache whose place it takes, if there is one.
    USERS_HUB_CACHE;
    /// The folder of what earlier dry runs compiled. A run only reads it.
    COMPILE_CACHE;

    /// `--steps`, or 0.
    STEPS;
    /// `--look-ahead`, in seconds.
    LOOK_AHEAD;
    /// `off` runs without the values layer.
    VALUES;
    /// The `Leaning` of this run's placeholders. If the user sets it, no others are tried.
    PLACEHOLDERS;
    /// The `Cure` that this run tries.
    CURE;
    /// `off` runs every step of a generation.
    SKIP_TOKENS;
    /// `off` runs without the virtual clock, and `timeline` has it keep every kernel, for `--trace`.
    CLOCK;
    /// Set by the user: the versions of flash-attn that the real machine has, or `off` for no stubs.
    FLASH_ATTN;

    /// The interpreter that vramscope is installed in. Its launcher sets this.
    OWN_PYTHON;
    /// For tests: the virtual NVML hides process ids, as it does in a container.
    HIDE_PIDS;
}

/// PyTorch's own variables for its allocator. Older and newer versions read different names.
pub const ALLOCATOR: [&str; 2] = ["PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"];
