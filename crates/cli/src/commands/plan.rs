use std::{ffi::OsString, path::PathBuf, time::Duration};

use anyhow::Result;
use clap::{ArgGroup, Args, builder::NonEmptyStringValueParser};
use vramscope_launch::Program;
use vramscope_plan::{Fit, IdleWorker, Planner, Sizes, Variable, conflict};
use vramscope_protocol::job::{Choice, Job, Trainer};
use vramscope_report::{Assumption, Goal, Mode, Recipe, Report, Verdict};

use crate::{
    flags::{
        CardFlags, GuardFlags, ModelFlags, PriceFlag, ProgramFlags, PythonFlag, TrainingFlags,
        values::{choice, count, seconds, tokens, variable},
    },
    outputs::{self, Outputs},
    progress,
    status::{Status, bad_input},
};

/// The steps of the user's program that are run, unless they say.
const STEPS: u64 = 3;

/// How many cards, which layout, how long and how many dollars? For a model, or for your own program
#[derive(Args)]
#[command(
    override_usage = "vramscope plan MODEL --tokens N --length N --global-batch N --gpu LIST [OPTIONS]\n       \
                      vramscope plan --gpu NAME --vary NAME=LIST... [OPTIONS] -- COMMAND...",
    group = ArgGroup::new("subject").args(["model", "command"]).required(true),
)]
pub struct Arguments {
    /// A Hub id, a model's folder or a config file
    #[arg(
        value_parser = NonEmptyStringValueParser::new(), requires_all = ["tokens", "length", "global_batch"],
        conflicts_with_all = ["vary", "ProgramFlags"],
    )]
    model: Option<String>,

    /// Your own program, with a {NAME} for each --vary
    #[arg(last = true, requires = "vary", conflicts_with_all = ["GoalFlags", "ModelFlags", "TrainingFlags"])]
    command: Vec<OsString>,

    /// Run the command with each of these in place of {NAME}, such as TP=1,2,4. It can be given several times
    #[arg(long, value_name = "NAME=LIST", value_parser = variable)]
    vary: Vec<Variable>,

    #[command(flatten)]
    python: PythonFlag,
    #[command(flatten)]
    goal: GoalFlags,
    #[command(flatten)]
    loading: ModelFlags,
    #[command(flatten)]
    training: TrainingFlags,
    #[command(flatten)]
    program: ProgramFlags,
    #[command(flatten)]
    card: CardFlags,
    #[command(flatten)]
    price: PriceFlag,
    #[command(flatten)]
    guard: GuardFlags,
    #[command(flatten)]
    outputs: Outputs,
}

#[derive(Args)]
#[command(next_help_heading = "A model")]
struct GoalFlags {
    /// The tokens to train on, over all epochs, such as 500M or 1B
    #[arg(long, value_name = "N", value_parser = tokens)]
    tokens: Option<u64>,

    /// The tokens of each sequence, such as 4k; k is 1024
    #[arg(long, value_name = "N", value_parser = count)]
    length: Option<u64>,

    /// The sequences of each step, on all cards together
    #[arg(long, value_name = "N", value_parser = count)]
    global_batch: Option<u64>,

    /// The deadline, such as 24h or 3d
    #[arg(long, value_name = "TIME", value_parser = seconds)]
    within: Option<Duration>,

    /// Plan for transformers' Trainer, or for TRL's SFTTrainer and `trl sft` [default: transformers]
    #[arg(long, value_parser = choice::<Trainer>())]
    trainer: Option<Trainer>,

    /// Run every layout, and not only those that may win
    #[arg(long)]
    try_all: bool,

    /// Save the best plan's config for `accelerate launch`
    #[arg(long, value_name = "FILE")]
    accelerate_config: Option<PathBuf>,

    /// Save the best plan's arguments for the trainer
    #[arg(long, value_name = "FILE")]
    trainer_config: Option<PathBuf>,
}

impl Arguments {
    pub fn run(self, idle: &mut Option<IdleWorker>) -> Result<Status> {
        let mut report = Report::new();
        match &self.model {
            Some(model) => self.for_model(model, idle, &mut report)?,
            None => self.for_program(&mut report)?,
        }
        report.interrupted = vramscope_launch::was_interrupted();
        let best = report.plans.iter().flatten().next();
        let recipe = best.and_then(|plan| plan.recipe.as_ref());
        let saved = recipe.map_or(Ok(()), |recipe| self.goal.save(recipe));
        self.outputs.deliver(&report, false).and(saved)?;
        Ok(match (best, report.runs.first()) {
            _ if report.interrupted => Status::Failed,
            (Some(_), _) => Status::Done,
            (None, Some(run)) if run.verdict != Verdict::Unknown => Status::OutOfMemory,
            (None, _) => Status::Failed,
        })
    }

    fn for_model(&self, model: &str, idle: &mut Option<IdleWorker>, report: &mut Report) -> Result<()> {
        let gpus = self.card.resolve_some(&mut report.assumed)?;
        let prices = self.price.resolve(&gpus)?.for_ranking(&gpus)?;
        let trainer = self.goal.trainer.unwrap_or_else(|| {
            let reason = "with trl, the plan is for `trl sft`, whose loss takes less memory";
            report.assumed.push(Assumption::new("--trainer", Trainer::Transformers.name(), reason));
            Trainer::Transformers
        });
        let job = self.loading.apply(model, self.training.job());
        let job = Job { mode: Some(Mode::Train), trainer: Some(trainer), cards: 1, ..job };
        conflict(&job).map_or(Ok(()), |conflict| Err(bad_input(conflict)))?;
        let mut taken = [ModelFlags::files(model), self.card.inputs()].concat();
        for path in [&self.goal.accelerate_config, &self.goal.trainer_config].into_iter().flatten() {
            if outputs::is_stdout(path) {
                return Err(bad_input("the report shows both configs. Give a file name in place of `-`"));
            }
            outputs::check_free(path, &taken)?;
            taken.push(path.clone());
        }
        self.outputs.check(&taken)?;

        let fit = Fit {
            python: self.python.path(),
            gpus,
            job,
            sizes: Sizes::default(),
            max: None,
            suggest: false,
            guard: self.guard.files(),
            network: self.guard.network(),
            trace: false,
            tf32: false,
        };
        let (goal, counts, tries_all) = (self.goal.goal(), self.card.counts(), self.goal.try_all);
        Planner { fit, goal, counts, prices: prices.0.clone(), tries_all }.run(
            idle,
            report,
            &mut progress::bar(),
        )?;
        prices.apply(report, 1);
        Ok(())
    }

    fn for_program(&self, report: &mut Report) -> Result<()> {
        self.card.resolve_some(&mut Vec::new())?;
        let program =
            self.program.resolve(self.command.clone(), &self.card, &self.guard, &mut report.assumed)?;
        let prices = self.price.resolve(program.gpu.as_slice())?;
        self.outputs.check(&self.card.inputs_with(&self.command))?;
        if program.steps.is_none() {
            report.assumed.push(Assumption::new("--steps", STEPS, "enough to time a step"));
        }
        let program = Program { steps: program.steps.or(Some(STEPS)), ..program };
        vramscope_plan::vary_program(&program, &self.vary, report, &mut progress::bar())?;
        prices.apply(report, program.cards());
        Ok(())
    }
}

impl GoalFlags {
    /// The parser has seen to it that a model comes with all three sizes.
    fn goal(&self) -> Goal {
        let [tokens, length, global_batch] =
            [self.tokens, self.length, self.global_batch].map(|it| it.unwrap_or(1));
        Goal { tokens, length, global_batch, within: self.within.map(|time| time.as_secs_f64()) }
    }

    fn save(&self, recipe: &Recipe) -> Result<()> {
        let files = [(&self.accelerate_config, &recipe.accelerate), (&self.trainer_config, &recipe.trainer)];
        files
            .into_iter()
            .try_for_each(|(path, text)| path.as_ref().map_or(Ok(()), |path| outputs::save(path, text)))
    }
}
