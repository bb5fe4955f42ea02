//! The probe modes that exercise the broker.

mod blocking;
mod calls;
mod container;
mod races;
mod raw;

pub fn run(mode: &str, args: &[String]) -> bool {
    match mode {
        "calls" => calls::serve(),
        "container" => container::exec("", args),
        "container-allowing" => container::exec(&args[0], &args[1..]),
        "race" => races::run(&args[0], args[1].parse().unwrap()),
        "fifo-open-order" => blocking::open_fifo_in_both_orders(),
        "fifo-interrupted" => blocking::interrupt_fifo_open(),
        "fifo-restarted" => blocking::restart_fifo_open(),
        "fifo-reader-killed" => blocking::kill_fifo_reader(),
        "fifo-stopped" => blocking::stop_during_fifo_open(),
        "traced" => blocking::raise_signal_while_traced(),
        "with-listener" => calls::run_with_listener(args),
        "many-blocked" => blocking::block_many_opens(),
        "signal-flood" => {
            blocking::run_under_signal_flood(args[0] == "restart", args[1].parse().unwrap())
        }
        "count-interruptions" => blocking::count_interruptions(args[0].parse().unwrap()),
        "many-threads" => blocking::run_threads_with_private_fs(args[0].parse().unwrap()),
        "write-and-run" => blocking::write_and_run(args[0].parse().unwrap()),
        _ => return false,
    }
    true
}
