//! What the agent's `operators` package calls.

use crate::operators::{self, Lesson, Operator};

#[unsafe(no_mangle)]
pub extern "C" fn vramscope_vgpu_attach(operator: &Operator, key: u16) {
    operators::attach(operator, key);
}

/// Whether the call that has just reached the hook is to end with a lesson.
#[unsafe(no_mangle)]
pub extern "C" fn vramscope_vgpu_wants_lesson() -> bool {
    operators::WANTS_LESSON.take()
}

#[unsafe(no_mangle)]
pub extern "C" fn vramscope_vgpu_learn(lesson: &Lesson) {
    operators::LESSON.set(Some(*lesson));
}

#[unsafe(no_mangle)]
pub extern "C" fn vramscope_vgpu_forget_lessons() {
    operators::forget();
}

#[unsafe(no_mangle)]
pub extern "C" fn vramscope_vgpu_queue_backward_with(queue: Callback) {
    operators::IN_BACKWARD.get_or_init(|| queue);
}

type Callback = extern "C" fn(u32);
